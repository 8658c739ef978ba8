/* Tickets hand an allocation to another process of the same user, without a copy. */
#ifndef GPUPOOL_TICKET_H
#define GPUPOOL_TICKET_H

#include <gpupool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Plain bytes: send them any way you like. */
typedef struct gpupool_ticket {
    uint8_t bytes[16];
} gpupool_ticket;

/* The text form is 32 hexadecimal digits; this counts the NUL too. */
#define GPUPOOL_TICKET_TEXT_SIZE 33

typedef struct gpupool_share_options {
    size_t struct_size;
    gpupool_stream stream; /* the ticket is given once the work queued on it has finished */
    int64_t hold_ms;       /* the daemon too holds the allocation, until the first open or this long; -1: no deadline */
} gpupool_share_options;

/* The bytes of a cudaIpcMemHandle_t, and where the allocation lies in what that handle opens. */
typedef struct gpupool_ipc_info {
    uint8_t handle[64];
    uint64_t offset;
    uint64_t size;
    uint64_t reserved[2];
} gpupool_ipc_info;

/*
 * ptr is the start of an allocation, or an opened ticket. The ticket works while anyone holds the allocation; after
 * that it gives GPUPOOL_E_NOT_FOUND, never other bytes.
 *
 * Every holder may write, and only the work before this call is ordered for you. `gpupoolctl clients` lists the tickets
 * that the daemon holds for hold_ms. gpupool_hold() in <gpupool/binding.h> ties such a hold to a pipe instead.
 */
GPUPOOL_API gpupool_status gpupool_share(gpupool *pool, void *ptr, const gpupool_share_options *options,
                                         gpupool_ticket *out);

/*
 * Each open is one reference, which gpupool_free() ends. size may be NULL.
 *
 * Another user's ticket gives GPUPOOL_E_DENIED, and one for a GPU that this process cannot see GPUPOOL_E_NO_DEVICE. A
 * context that is set to IPC or to VMM sharing cannot open a ticket of the other kind.
 */
GPUPOOL_API gpupool_status gpupool_open(gpupool *pool, const gpupool_ticket *ticket, void **out, size_t *size);

GPUPOOL_API void gpupool_ticket_format(const gpupool_ticket *ticket, char out[GPUPOOL_TICKET_TEXT_SIZE]);

/* Ignores letter case and surrounding white space. */
GPUPOOL_API gpupool_status gpupool_ticket_parse(const char *text, gpupool_ticket *out);

/*
 * For a program that does not link this library and calls cudaIpcOpenMemHandle itself. The daemon cannot count that
 * program's reference, so keep the allocation until it has closed the handle. The handle opens the whole node, which is
 * therefore never lent again. Needs GPUPOOL_SHARING_IPC, in the options or as the daemon's setting.
 */
GPUPOOL_API gpupool_status gpupool_ipc_handle(gpupool *pool, void *ptr, gpupool_ipc_info *out);

#ifdef __cplusplus
}
#endif

#endif
