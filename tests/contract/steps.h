/* Steps are driver calls on an item. Any process can take one: the caller directly, or another through peer.h. */
#pragma once

#include "tests/gpu/kernels.h"

#define BLOCK_SIZE (4 * MIB) /* two of the usual granules, so that half of it can be mapped */

struct item {
    size_t size;
    CUdeviceptr address;
    CUipcMemHandle ipc;
    unsigned ipc_flags;
    CUmemGenericAllocationHandle vmm;
    size_t map_offset;
    CUmemAccess_flags access;
    int fd;
    CUevent event;
    CUipcEventHandle event_handle;
    unsigned char value;
    uint64_t figure; /* what a step measured */
};

#define ITEM_INIT                                                                                                      \
    {                                                                                                                  \
        .size = BLOCK_SIZE, .ipc_flags = CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS,                                           \
        .access = CU_MEM_ACCESS_FLAGS_PROT_READWRITE, .fd = -1, .value = 0xa5                                          \
    }

/* Results that no driver gives. */
#define WRONG_BYTES ((CUresult)1001)
#define NO_ANSWER ((CUresult)1002)
#define PEER_DIED ((CUresult)1003)

typedef CUresult step_fn(struct item *item);

#define TRY(call)                                                                                                      \
    do {                                                                                                               \
        CUresult tried = (call);                                                                                       \
        if (tried != CUDA_SUCCESS)                                                                                     \
            return tried;                                                                                              \
    } while (0)

step_fn driver_start;  /* cuInit alone */
step_fn context_start; /* cuInit, and makes GPU 0's primary context current */
step_fn context_fault; /* runs a kernel that writes to no memory, which leaves a sticky error */
step_fn free_memory;   /* into `figure` */

/* Each of these waits for its work. `value` is in every byte. */
step_fn memory_fill, memory_upload, memory_fill_by_kernel, memory_check;

step_fn ipc_create; /* allocates, fills and exports */
step_fn ipc_export, ipc_open, ipc_close, ipc_free;

step_fn vmm_create, vmm_export, vmm_import, vmm_release;
step_fn vmm_map;        /* reserves and maps, which leaves it inaccessible */
step_fn vmm_set_access; /* to `access` */
step_fn vmm_unmap_only; /* keeps the addresses reserved */
step_fn vmm_free_addresses;
step_fn vmm_unmap;         /* and frees the addresses */
step_fn vmm_create_full;   /* creates, maps, fills and exports */
step_fn vmm_open;          /* imports, maps, sets access and releases the handle */
step_fn vmm_open_in_place; /* the same at `address`, which is reserved */

step_fn page_pin, page_unpin; /* one page of host memory, always the same */

step_fn event_create;         /* for other processes, and exports it */
step_fn event_record_stalled; /* behind work that never ends */
step_fn event_open, event_query;

CUmemAllocationProp vmm_properties(void);
CUmemPoolProps pool_properties(void);
CUmemoryPool pool_current(void); /* of GPU 0, as are the graphs below */
uint64_t pool_reserved(CUmemoryPool pool);
uint64_t graphs_reserved(void);
CUDA_ARRAY3D_DESCRIPTOR array_shape(size_t width, size_t height); /* four bytes a texel */
int gpu_attribute(CUdevice_attribute attribute);                  /* of GPU 0, in this process */
