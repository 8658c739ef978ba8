/*
 * What a cell holds: one array, a record of named fields, or both. These calls write and read the same descriptions as
 * the Python package and `gpupoolctl send`. A program that only moves bytes needs none of them.
 *
 * Arrays lie in the cell, on its device. Values, which are scalars, text, bytes and none, travel beside it in host
 * memory. Each cell is described anew after its acquire, so names, types and shapes may change from one to the next.
 *
 * The calls that write take a cell that is acquired and not yet sent, and change nothing if they fail. Those that read
 * also take one that is received and not yet released, on any thread, and give GPUPOOL_E_PROTOCOL for a description
 * that makes no sense. The cell's producer or consumer must still be open.
 */
#ifndef GPUPOOL_RECORD_H
#define GPUPOOL_RECORD_H

#include <gpupool/bundle.h>
#include <gpupool/channel.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUPOOL_MAX_FIELDS 256      /* of a record */
#define GPUPOOL_FIELD_ALIGNMENT 256 /* of each array in its cell */
#define GPUPOOL_MAX_USER_META 120   /* see gpupool_cell_set_meta() */

/*
 * Bytes for a record's names, shapes and values together. A producer of more than 64 cells has 64 times this in all,
 * divided among them. Only what is used takes memory.
 */
#define GPUPOOL_RECORD_ROOM 1048576

/* Later releases may add kinds. */
typedef enum gpupool_field_kind {
    GPUPOOL_FIELD_ARRAY = 1,
    GPUPOOL_FIELD_SCALAR = 2, /* one element of its dtype */
    GPUPOOL_FIELD_TEXT = 3,   /* UTF-8. Python takes any other byte as it does in a file's name */
    GPUPOOL_FIELD_BYTES = 4,
    GPUPOOL_FIELD_NONE = 5, /* Python's None */
} gpupool_field_kind;

/* Its pointers are valid while the cell is yours. In an acquired cell, `name` and a value last until the next write. */
typedef struct gpupool_field {
    const char *name; /* "" for the cell's own array */
    void *data;       /* on `device`. A value is 8-byte aligned and followed by a NUL, which `size` leaves out */
    size_t size;
    gpupool_field_kind kind;
    gpupool_dtype dtype; /* GPUPOOL_DTYPE_U8 unless it is an array or a scalar */
    int device;          /* the cell's for an array; GPUPOOL_HOST for a value */
    uint32_t ndim;       /* 0 for a value */
    uint64_t shape[GPUPOOL_MAX_DIMS];
    uint64_t reserved[4];
} gpupool_field;

/* ---- The cell's own array, at cell->data. Its description takes the cell's `meta`. ---- */

/* Row-major. Sets the cell's size. It must come before any array field, as those follow it. */
GPUPOOL_API gpupool_status gpupool_cell_set_array(gpupool_cell *cell, gpupool_dtype dtype, unsigned ndim,
                                                  const uint64_t *shape);

/*
 * Bytes that nobody has described count as an array of GPUPOOL_DTYPE_U8. GPUPOOL_E_NOT_FOUND if it has only fields.
 * Values leave the cell's size as it is, so set that to 0 in a record that has no array.
 */
GPUPOOL_API gpupool_status gpupool_cell_get_array(const gpupool_cell *cell, gpupool_field *out);

/* Up to GPUPOOL_MAX_USER_META bytes of your own, beside that description. They are `cell.meta` in Python. */
GPUPOOL_API gpupool_status gpupool_cell_set_meta(gpupool_cell *cell, const void *bytes, size_t size);

/* Those bytes, which lie in *cell. If its `meta` holds no description, all of that. */
GPUPOOL_API gpupool_status gpupool_cell_get_meta(const gpupool_cell *cell, const void **bytes, size_t *size);

/* ---- Writing fields. A name is 1 to GPUPOOL_MAX_NAME bytes of UTF-8. ---- */

/*
 * Makes room in the cell for an array, after those that it has, and sets the cell's size to its end. Fill it in place
 * at *data. Gives GPUPOOL_E_INVALID if it does not fit, and GPUPOOL_E_EXISTS if the name is taken.
 */
GPUPOOL_API gpupool_status gpupool_field_add_array(gpupool_cell *cell, const char *name, gpupool_dtype dtype,
                                                   unsigned ndim, const uint64_t *shape, void **data);

/*
 * These copy a value, in place of any that has the name. GPUPOOL_E_LIMIT if GPUPOOL_RECORD_ROOM has no room for it,
 * beside the one that it replaces.
 */
GPUPOOL_API gpupool_status gpupool_field_set_int(gpupool_cell *cell, const char *name, int64_t value);
GPUPOOL_API gpupool_status gpupool_field_set_float(gpupool_cell *cell, const char *name, double value);
GPUPOOL_API gpupool_status gpupool_field_set_text(gpupool_cell *cell, const char *name, const char *text);

/* Any kind but an array. `dtype` counts only for a scalar, and `size` is then that of one element. */
GPUPOOL_API gpupool_status gpupool_field_set_value(gpupool_cell *cell, const char *name, gpupool_field_kind kind,
                                                   gpupool_dtype dtype, const void *value, size_t size);

/* ---- Reading fields. For a missing one, GPUPOOL_E_NOT_FOUND names those that there are. ---- */

/* 0 unless the cell is a record, and never above GPUPOOL_MAX_FIELDS. */
GPUPOOL_API unsigned gpupool_field_count(const gpupool_cell *cell);

/* In the order in which they were last written. */
GPUPOOL_API gpupool_status gpupool_field_at(const gpupool_cell *cell, unsigned index, gpupool_field *out);
GPUPOOL_API gpupool_status gpupool_field_find(const gpupool_cell *cell, const char *name, gpupool_field *out);

/*
 * The first takes a bool or any integer that an int64_t holds. The second takes a float of 32 or 64 bits, or an integer
 * that a double holds exactly. Anything else gives GPUPOOL_E_INVALID.
 */
GPUPOOL_API gpupool_status gpupool_field_get_int(const gpupool_cell *cell, const char *name, int64_t *out);
GPUPOOL_API gpupool_status gpupool_field_get_float(const gpupool_cell *cell, const char *name, double *out);

/* Gives GPUPOOL_E_INVALID for text that has a NUL in it, which gpupool_field_find() gives whole. */
GPUPOOL_API gpupool_status gpupool_field_get_text(const gpupool_cell *cell, const char *name, const char **out);

#ifdef __cplusplus
}
#endif

#endif
