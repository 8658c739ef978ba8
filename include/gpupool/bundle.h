/*
 * A bundle is a named group of blocks, such as a model's weights, that outlives its creator. It begins as a draft,
 * which only its creator can see and which ends with its creator. Committing publishes it, read-only for good.
 *
 * Names. A name is 1 to 255 bytes of UTF-8 without control characters, and does not start with '~'. It belongs to the
 * calling user. Another user's bundle is "~USER/NAME", where USER is a login name or a uid. A named tenant
 * counts as a user, and as a group with no other member: see gpupool_tenant().
 *
 * Threads. Any number of threads may look up, read, fill, wake and sleep one bundle at once. Defining, setting
 * metadata, committing and closing need the handle to themselves.
 *
 * Fork. In a child, a handle answers GPUPOOL_E_FORKED. The bytes of a committed bundle in host memory stay readable.
 *
 * Access. The daemon's administrators may open and remove any bundle, but only its owner can replace it. The owner's
 * quota pays for the bytes, also while others hold a version that has been removed. The kernel keeps host memory
 * read-only. With VMM the mapping is read-only, but a reader can ask the driver for write access. An IPC handle is
 * always writable.
 *
 * Size. A bundle is one allocation on one device, rounded up to 2 MiB.
 *
 * Restarts. Under systemd a bundle survives a restart or a crash of the daemon, unless it is LOADED with IPC sharing.
 * It takes two places in the descriptor store, or three with a host copy; if that is full, the create or the commit
 * gives GPUPOOL_E_LIMIT. The readers of a bundle that is lost get GPUPOOL_EVENT_BUNDLE_REMOVED with the status
 * GPUPOOL_E_NOT_FOUND, and should close it and load it again.
 */
#ifndef GPUPOOL_BUNDLE_H
#define GPUPOOL_BUNDLE_H

#include <gpupool/context.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUPOOL_MAX_NAME 255           /* bytes in a name, a tag or a source key, without the NUL */
#define GPUPOOL_MAX_DIMS 16            /* in a shape */
#define GPUPOOL_MAX_BLOCKS 1000000     /* in a bundle; it may have as many metadata entries */
#define GPUPOOL_MAX_METADATA 134217728 /* bytes in a bundle's metadata keys and values together */
#define GPUPOOL_MAX_WAKE 256           /* bundles that one call wakes */
#define GPUPOOL_BLOCK_ALIGNMENT 256

typedef struct gpupool_bundle gpupool_bundle;

/* ---- Element types: those of safetensors, and raw elements. Later releases may add more. ---- */

typedef enum gpupool_dtype {
    GPUPOOL_DTYPE_RAW = 0, /* of element_size bytes each */
    GPUPOOL_DTYPE_BOOL = 1,
    GPUPOOL_DTYPE_U8 = 2,
    GPUPOOL_DTYPE_I8 = 3,
    GPUPOOL_DTYPE_U16 = 4,
    GPUPOOL_DTYPE_I16 = 5,
    GPUPOOL_DTYPE_U32 = 6,
    GPUPOOL_DTYPE_I32 = 7,
    GPUPOOL_DTYPE_U64 = 8,
    GPUPOOL_DTYPE_I64 = 9,
    GPUPOOL_DTYPE_F16 = 10,
    GPUPOOL_DTYPE_BF16 = 11,
    GPUPOOL_DTYPE_F32 = 12,
    GPUPOOL_DTYPE_F64 = 13,
    GPUPOOL_DTYPE_C64 = 14,
    GPUPOOL_DTYPE_F8_E5M2 = 15,
    GPUPOOL_DTYPE_F8_E4M3 = 16,
    GPUPOOL_DTYPE_F8_E8M0 = 17,
    GPUPOOL_DTYPE_F8_E4M3FNUZ = 18,
    GPUPOOL_DTYPE_F8_E5M2FNUZ = 19,
    GPUPOOL_DTYPE_F6_E2M3 = 20,
    GPUPOOL_DTYPE_F6_E3M2 = 21,
    GPUPOOL_DTYPE_F4 = 22,
    GPUPOOL_DTYPE_C128 = 23, /* PyTorch and NumPy have it; safetensors does not */
} gpupool_dtype;

/* "BF16" and so on, as safetensors spells them, or "RAW". NULL for a type that this release does not know. */
GPUPOOL_API const char *gpupool_dtype_name(gpupool_dtype dtype);

/* Bits in one element; 0 for GPUPOOL_DTYPE_RAW and unknown types. */
GPUPOOL_API unsigned gpupool_dtype_bits(gpupool_dtype dtype);

/* Ignores letter case. */
GPUPOOL_API gpupool_status gpupool_dtype_parse(const char *name, gpupool_dtype *out);

/* ---- Blocks ---- */

/* Row-major. ndim 0 is a scalar, and a 0 in the shape an empty block. The elements must fill whole bytes. */
typedef struct gpupool_block_spec {
    const char *tag; /* up to GPUPOOL_MAX_NAME bytes of UTF-8, unique in the bundle */
    gpupool_dtype dtype;
    uint32_t ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS];
    uint64_t element_size; /* only for GPUPOOL_DTYPE_RAW; default 1 */
    const char *alias_of;  /* the tag of an earlier block of the same size, whose bytes this one shares; or NULL */
    uint64_t reserved[4];  /* zero */
} gpupool_block_spec;

/* Its pointers are valid until the bundle is closed. A commit moves the data only with GPUPOOL_BUNDLE_MAY_SLEEP. */
typedef struct gpupool_block {
    void *data; /* on `device`, aligned to GPUPOOL_BLOCK_ALIGNMENT; NULL if size is 0 */
    size_t size;
    gpupool_dtype dtype;
    uint32_t ndim;
    uint64_t shape[GPUPOOL_MAX_DIMS];
    uint64_t element_size; /* in bytes; 0 for types of less than a byte */
    const char *tag;
    const char *alias_of; /* the first block that has these bytes, or NULL if this is it */
    size_t index;         /* its place among the specs */
    int device;           /* GPUPOOL_HOST if this handle has the host copy of a READY bundle */
    uint32_t read_only;   /* 1 once committed */
    uint64_t reserved[4];
} gpupool_block;

/* ---- Options ---- */

enum {
    /*
     * Creating: the commit replaces a bundle of that name. Without it, a name in use is GPUPOOL_E_EXISTS. The new
     * version keeps the group, mode, time to live and spillability that the options leave at their defaults.
     */
    GPUPOOL_BUNDLE_REPLACE = 1 << 0,
    /* Creating: while nobody has it open and awake, the daemon may move it to host memory when its GPU is short. */
    GPUPOOL_BUNDLE_SPILLABLE = 1 << 1,
    /* Creating: fill it in host memory and commit it as READY, so that it needs no room on its GPU until opened. */
    GPUPOOL_BUNDLE_COMMIT_READY = 1 << 2,
    /* Opening: do not load a READY bundle, but map its host copy. */
    GPUPOOL_BUNDLE_NO_LOAD = 1 << 3,
    /* Opening: fail with GPUPOOL_E_NO_DEVICE unless the bundle belongs on options.device. */
    GPUPOOL_BUNDLE_CHECK_DEVICE = 1 << 4,
    /*
     * gpupool_bundle_open(): only the blocks' descriptions, with NULL for their data, and the metadata. It needs no GPU
     * or driver, loads nothing and does not count as a use. The handle holds no version, so it is never current.
     */
    GPUPOOL_BUNDLE_CATALOG_ONLY = 1 << 5,
    /* Creating or opening: keep a descriptor of the host memory, for gpupool_bundle_memory() in <gpupool/binding.h>. */
    GPUPOOL_BUNDLE_KEEP_DESCRIPTOR = 1 << 6,
    /* Creating: it is not spillable, even if the version that it replaces is. */
    GPUPOOL_BUNDLE_NOT_SPILLABLE = 1 << 7,
    /* Creating: if the name is in use, go by that bundle's device, and not by the `device` argument. */
    GPUPOOL_BUNDLE_KEEP_DEVICE = 1 << 8,
    /*
     * Creating or opening: if it is spillable and its GPU has no room now, neither wait nor fail, but begin asleep.
     * Such a draft has its blocks in host memory, and the commit gives them their addresses on the GPU.
     */
    GPUPOOL_BUNDLE_MAY_SLEEP = 1 << 9,
};

/* A call ignores what does not concern it, and copies the strings. */
typedef struct gpupool_bundle_options {
    size_t struct_size;
    uint32_t flags;    /* GPUPOOL_BUNDLE_* */
    uint32_t mode;     /* as for a file: read lets others open it, write lets them spill and remove it; default 0600 */
    const char *group; /* a name or a gid, of which the caller is a member; default: the caller's own */
    /* Says what it was loaded from. Opening with a key passes over a bundle that has another, as stale. */
    const char *source_key;
    int64_t ttl_ms; /* it is removed once nobody has had it open for this long; -1, or by default: never */
    int timeout_ms; /* how long gpupool_bundle_open() waits for the bundle to be committed, or its GPU to be back */
    int device;     /* see GPUPOOL_BUNDLE_CHECK_DEVICE */
    /* Opening passes over the version that has this id. With timeout_ms, that waits for a newer one. */
    uint64_t other_than;
    /* Opens the version that has this id and no other, also a replaced or removed one that somebody still holds. */
    uint64_t id;
} gpupool_bundle_options;

/* ---- Creating ---- */

/* Makes a draft, all zero and writable. n may be 0. Waits for memory as long as the context's alloc_timeout_ms. */
GPUPOOL_API gpupool_status gpupool_bundle_create(gpupool *pool, const char *name, int device,
                                                 const gpupool_block_spec *specs, size_t n,
                                                 const gpupool_bundle_options *options, gpupool_bundle **out);

/*
 * Opens the bundle, or else makes the caller the one who loads it. If *must_load is 0, the bundle is open. If it is 1,
 * the bundle is a draft without blocks: call gpupool_bundle_define(), fill it and commit it. Other callers meanwhile
 * wait, for up to timeout_ms; if the loader closes its draft or dies, one of them takes over. A bundle whose source key
 * is not options.source_key is replaced in the same way. One on another device is GPUPOOL_E_EXISTS.
 */
GPUPOOL_API gpupool_status gpupool_bundle_open_or_create(gpupool *pool, const char *name, int device,
                                                         const gpupool_bundle_options *options, int timeout_ms,
                                                         gpupool_bundle **out, int *must_load);

/* Gives the loader's draft its blocks and its memory, once. After a failure it may be tried again. */
GPUPOOL_API gpupool_status gpupool_bundle_define(gpupool_bundle *bundle, const gpupool_block_spec *specs, size_t n);

/* On a draft. Both are UTF-8, and are copied. Setting a key again replaces its value. */
GPUPOOL_API gpupool_status gpupool_bundle_set_metadata(gpupool_bundle *bundle, const char *key, const char *value);

/* Bytes for part of a block, from host memory or from a file. */
typedef struct gpupool_fill {
    size_t block;       /* its index */
    uint64_t offset;    /* in the block */
    uint64_t size;      /* in bytes */
    const void *memory; /* if NULL, the bytes come from fd */
    int fd;             /* a regular file; its position is neither used nor changed */
    uint32_t padding;   /* zero */
    uint64_t file_offset;
    const char *file_name; /* for messages; may be NULL */
    uint64_t reserved[3];  /* zero */
} gpupool_fill;

/* Runs on the thread that called, about 20 times a second and at the end. Anything but 0 ends the fill. */
typedef int (*gpupool_progress_fn)(uint64_t done, uint64_t total, void *arg);

typedef struct gpupool_fill_options {
    size_t struct_size;
    gpupool_progress_fn progress;
    void *progress_arg;
    uint32_t threads;  /* that read; default: one for each CPU, up to 8 */
    uint32_t stages;   /* pinned staging buffers for a GPU; default: two for each thread */
    size_t stage_size; /* default: 4 MiB */
} gpupool_fill_options;

/*
 * Copies into a draft, with several threads, and returns once the bytes have arrived. Give all the ranges in one call,
 * so that reading and uploading overlap. They must not overlap each other, or work still queued on the same bytes.
 * The progress callback or gpupool_interrupt() ends it with GPUPOOL_E_INTERRUPTED.
 */
GPUPOOL_API gpupool_status gpupool_bundle_fill(gpupool_bundle *bundle, const gpupool_fill *fills, size_t n,
                                               const gpupool_fill_options *options);

/* The same, for one range of host memory. */
GPUPOOL_API gpupool_status gpupool_bundle_write(gpupool_bundle *bundle, size_t block, uint64_t offset, const void *from,
                                                size_t size);

/*
 * Waits for the work queued on `stream`, makes the blocks read-only where they are, and publishes the bundle. The
 * handle is then an open bundle. After a failure it can only be closed; and unless that was GPUPOOL_E_INTERRUPTED or
 * GPUPOOL_E_NO_DAEMON, which leave the daemon's answer unknown, nothing was published.
 *
 * It does not wait for GPU work on a bundle that belongs on the host. Such a bundle is sealed, which fails if the
 * creator has made another writable mapping of it or keeps it pinned. The version that is replaced keeps its memory
 * until now, so if both do not fit, first remove or spill that one, or use GPUPOOL_BUNDLE_COMMIT_READY. With that flag
 * this handle has the host copy: close it and open the name to get the GPU's.
 */
GPUPOOL_API gpupool_status gpupool_bundle_commit(gpupool_bundle *bundle, gpupool_stream stream);

/* ---- Reading ---- */

/*
 * Maps the newest version, which the handle keeps whatever happens to the name. Loads a READY bundle first.
 *
 * Loading waits for room as long as the context's alloc_timeout_ms, and only a spillable bundle then keeps its host
 * copy. While the daemon cannot use the bundle's GPU, this waits for timeout_ms and gives GPUPOOL_E_NO_DEVICE.
 */
GPUPOOL_API gpupool_status gpupool_bundle_open(gpupool *pool, const char *name, const gpupool_bundle_options *options,
                                               gpupool_bundle **out);

/*
 * Waits for this process's work on the bundle's GPU, on every stream, and unmaps. Discards a draft. Accepts NULL.
 *
 * It does not wait for GPU work on a bundle that belongs on the host, so finish that first.
 */
GPUPOOL_API void gpupool_bundle_close(gpupool_bundle *bundle);

/* These work on drafts too, take constant time and make no system call. */
GPUPOOL_API gpupool_status gpupool_bundle_find(gpupool_bundle *bundle, const char *tag, gpupool_block *out);
GPUPOOL_API gpupool_status gpupool_bundle_block(gpupool_bundle *bundle, size_t index, gpupool_block *out);
GPUPOOL_API size_t gpupool_bundle_block_count(const gpupool_bundle *bundle);

/* In the order first set. The strings live until the bundle is closed or, in a draft, until the next change. */
GPUPOOL_API gpupool_status gpupool_bundle_metadata(gpupool_bundle *bundle, const char *key, const char **value);
GPUPOOL_API gpupool_status gpupool_bundle_metadata_at(gpupool_bundle *bundle, size_t index, const char **key,
                                                      const char **value);
GPUPOOL_API size_t gpupool_bundle_metadata_count(const gpupool_bundle *bundle);

/*
 * Copies part of a block to host memory, wherever the block is, and returns once the bytes have arrived.
 * GPUPOOL_E_ASLEEP if the handle is.
 */
GPUPOOL_API gpupool_status gpupool_bundle_read(gpupool_bundle *bundle, size_t block, uint64_t offset, void *to,
                                               size_t size);

/* 0 once the context has heard that this version was replaced or removed, or was lost with the daemon; else 1. */
GPUPOOL_API int gpupool_bundle_is_current(const gpupool_bundle *bundle);

/* ---- Taking turns on a GPU ---- */

/*
 * A handle is awake until its first sleep. From then on it is awake from each wake to the matching sleep, and such
 * pairs may nest and may overlap in several threads. The blocks keep their addresses throughout. While the handle is
 * asleep, a kernel that touches them may fault, after which the process cannot use CUDA.
 *
 * A handle with host memory is always awake: these calls succeed and do nothing, in a forked child too.
 */

/*
 * Ends one wake. After the last, or if there was none, the daemon may take the memory once the work that this process
 * has queued so far, on any stream, has finished. That sleep must not come during a graph capture. If it fails, the
 * wake has ended but the handle stays awake until its next sleep. With sharing = ipc it is GPUPOOL_E_INVALID.
 *
 * It does not wait for that work, except with a driver before 555 or in a context from cuCtxCreate. It does not see
 * such a context unless that is current. Sleeping moves nothing, and lets the daemon evict only a spillable bundle; any
 * other moves only at gpupool_bundle_spill(). A handle that has slept takes a file descriptor, and one of its user's
 * max_descriptors.
 */
GPUPOOL_API gpupool_status gpupool_bundle_sleep(gpupool_bundle *bundle);

/*
 * Returns once the bytes are on the GPU. timeout_ms limits the wait for others to make room, but not the copying. It
 * fails with GPUPOOL_E_TIMEOUT, naming who is in the way, or with GPUPOOL_E_NO_MEMORY or GPUPOOL_E_QUOTA if the bundle
 * could never fit. Even with -1 it times out once a holder whose room it needs has been stopped for 10 s. If the bytes
 * are still there and nobody has waited long for their room, it makes no system call.
 *
 * Even with a timeout of 0 it evicts sleepers and loads the bundle. The timeout can be overrun by 500 ms for each
 * sleeper whose queued work still runs, by 5 s for such work if this or an earlier request has a timeout of 0 or is a
 * spill, and for as long as the daemon is stopped.
 *
 * Once another request has waited for the daemon's switch_after, and this bundle has had as long on the GPU, new wakes
 * queue behind that request. One that is nested in a wake of the same thread goes ahead. Another thread's goes ahead if
 * the running wakes have not ended after 2 s, as they may be waiting for it, and the next try lasts twice as long.
 *
 * If a copy fails, the bundle stays whole where it was. A replaced or removed version goes on taking turns. If the
 * daemon has lost the bundle, a handle whose bytes are still on the GPU keeps working, and any other gives
 * GPUPOOL_E_NOT_FOUND.
 */
GPUPOOL_API gpupool_status gpupool_bundle_wake(gpupool_bundle *bundle, int timeout_ms);

/*
 * Wakes all of these or none, so that two programs cannot each hold what the other waits for. They are handles of one
 * context, on any GPUs. Each then needs a sleep of its own.
 */
GPUPOOL_API gpupool_status gpupool_bundle_wake_all(gpupool_bundle *const *bundles, size_t n, int timeout_ms);

/* 1 if the handle is asleep, whether or not the daemon has taken the memory; else 0. */
GPUPOOL_API int gpupool_bundle_is_asleep(gpupool_bundle *bundle);

/* ---- Managing ---- */

typedef enum gpupool_bundle_state {
    GPUPOOL_BUNDLE_EMPTY = 0,  /* a draft */
    GPUPOOL_BUNDLE_READY = 1,  /* committed, and in host memory only */
    GPUPOOL_BUNDLE_LOADED = 2, /* committed, and on its device */
} gpupool_bundle_state;

typedef enum gpupool_bundle_standing {
    GPUPOOL_BUNDLE_CURRENT = 0,  /* it has its name, or is a draft */
    GPUPOOL_BUNDLE_REPLACED = 1, /* these two last only as long as they are held */
    GPUPOOL_BUNDLE_REMOVED = 2,
} gpupool_bundle_standing;

typedef enum gpupool_holder_state {
    GPUPOOL_HOLDER_AWAKE = 0,
    GPUPOOL_HOLDER_ASLEEP = 1,
    GPUPOOL_HOLDER_WAITING = 2, /* in a wake */
    GPUPOOL_HOLDER_SILENT = 3,  /* it was asked for the memory and does not answer, as when it is stopped */
} gpupool_holder_state;

/* A context that has a bundle open, or is filling it. */
typedef struct gpupool_bundle_holder {
    uint32_t pid; /* as the daemon sees it; 0, with empty strings, if the caller may not know who it is */
    uint32_t uid;
    const char *label;
    const char *command;
    uint64_t references;
    gpupool_holder_state state;
    uint32_t padding;
    uint64_t waiting_ms; /* how long its oldest wake has waited, or 0 */
    uint64_t reserved[1];
} gpupool_bundle_holder;

/* Stands for a GPU wherever the driver is not loaded: in a listing, a catalog, or the host copy of a READY bundle. */
#define GPUPOOL_DEVICE_UNSEEN (-2)

/* The library makes these, and later releases may add fields at the end. No string is NULL. */
typedef struct gpupool_bundle_info {
    size_t struct_size;
    const char *name; /* without "~USER/" */
    uint32_t owner;   /* uid and gid, as the daemon sees them */
    uint32_t group;
    uint32_t mode;
    uint32_t flags; /* GPUPOOL_BUNDLE_SPILLABLE */
    gpupool_bundle_state state;
    gpupool_bundle_standing standing;
    uint64_t version;        /* from 1, and anew once nothing is left of the name; 0 for a draft */
    uint64_t size;           /* of its blocks, with the padding between them */
    uint64_t reserved_bytes; /* of the node that holds them */
    uint64_t n_blocks;
    const char *device_name; /* where it belongs: "host" or "cuda:N", as the daemon numbers its GPUs */
    uint8_t device_uuid[16];
    int device;        /* the same as this process numbers them, or GPUPOOL_DEVICE_UNSEEN */
    uint32_t survives; /* 1 if it would outlast a restart of the daemon */
    const char *source_key;
    int64_t ttl_ms;
    uint64_t age_ms;                      /* since the commit; of a draft, since it was begun */
    uint64_t idle_ms;                     /* since it was last open anywhere; 0 while it is */
    const gpupool_bundle_holder *holders; /* only in a listing */
    size_t n_holders;
    uint64_t id; /* of this version. Unlike its number, it never comes again, even from another daemon */
    /*
     * The uid that wrote the metadata, as this process numbers users. It is the kernel's word, where `owner` is the
     * daemon's. Only for an open bundle; else UINT32_MAX.
     */
    uint32_t author;
    uint32_t padding;
    /* Why the daemon cannot use its GPU now, or empty. The bundle is kept, and opens again once the GPU is back. */
    const char *unavailable;
    uint64_t host_copy_bytes; /* of the copy that a LOADED bundle keeps in host memory, or 0 */
    uint64_t switches;        /* times that this run of the daemon has brought it onto its GPU from host memory */
    uint64_t switch_ns;       /* spent in copying it onto the GPU and off it */
} gpupool_bundle_info;

typedef struct gpupool_bundle_listing {
    const gpupool_bundle_info *const *bundles; /* by owner, name and version, a name's drafts last */
    size_t count;
} gpupool_bundle_listing;

/* As of the create, define, commit or open. Lives until the next of those on this handle, or until it is closed. */
GPUPOOL_API const gpupool_bundle_info *gpupool_bundle_describe(const gpupool_bundle *bundle);

/*
 * Lists what the caller may read: every name if `name` is NULL. That includes the caller's drafts, and replaced or
 * removed versions that are still held. An unknown name gives an empty listing. Never loads the CUDA driver.
 */
GPUPOOL_API gpupool_status gpupool_bundle_list(gpupool *pool, const char *name, gpupool_bundle_listing **out);
GPUPOOL_API void gpupool_bundle_listing_free(gpupool_bundle_listing *listing); /* accepts NULL */

/* The name is free at once. Readers keep the bytes until they close; gpupool_bundle_list() says who they are. */
GPUPOOL_API gpupool_status gpupool_bundle_remove(gpupool *pool, const char *name);

/*
 * Moves a bundle from its GPU to host memory, and returns once it is READY. GPUPOOL_E_DENIED, naming the holders, if
 * any of them is awake; GPUPOOL_E_INVALID if it belongs on the host.
 *
 * The host copy counts against the owner's host quota. If the move fails, the bundle stays whole where it was.
 */
GPUPOOL_API gpupool_status gpupool_bundle_spill(gpupool *pool, const char *name);

/* 32 hexadecimal digits and the NUL. */
#define GPUPOOL_SOURCE_KEY_SIZE 33

/*
 * Derives a source key that changes when any of the files does: from each one's inode, size, times and first and last
 * bytes, so it is quick whatever their size. Follows symbolic links. A folder stands for all the files under it whose
 * names do not start with a dot; the index of a sharded model (*.index.json) for itself and its shards; and a
 * repository in the Hugging Face cache for the snapshot that its refs/main names. So the key of a path is the one that
 * `gpupoolctl load` gives it. The order of the paths and the way they are spelt do not matter.
 */
GPUPOOL_API gpupool_status gpupool_source_key(const char *const *paths, size_t n, char out[GPUPOOL_SOURCE_KEY_SIZE]);

#ifdef __cplusplus
}
#endif

#endif
