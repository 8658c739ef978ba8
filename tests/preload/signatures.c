/* Compiles only if each row of hooks.h has the parameters, version and stream variant that NVIDIA's headers give it. */
#define __CUDA_API_VERSION_INTERNAL /* declares the older forms too */

#include <cudaTypedefs.h>
#include <stddef.h>

#include "client/preload/hooks.h"

#define SAME_TYPE(a, b) __builtin_types_compatible_p(a, b)

/* Older headers lack some of the rows. */
#if CUDA_VERSION >= 13000

_Static_assert(offsetof(struct graph_node_parameters, alloc) == offsetof(CUgraphNodeParams, alloc), "alloc");
_Static_assert(offsetof(struct graph_node_parameters, freed) == offsetof(CUgraphNodeParams, free.dptr), "freed");
_Static_assert(sizeof(CUDA_MEM_ALLOC_NODE_PARAMS) == sizeof(CUDA_MEM_ALLOC_NODE_PARAMS_v2), "the two forms agree");

/* The table does without the two types that CUDA 12.0 lacks: it has a stand-in for one, and void for the other. */
#define graph_node_parameters CUgraphNodeParams_st
#define MATCHES(parameters, type)                                                                                      \
    (SAME_TYPE(CUresult(*) parameters, type) ||                                                                        \
     (SAME_TYPE(CUresult(*) parameters, ADD_NODE(void)) && SAME_TYPE(type, ADD_NODE(CUgraphEdgeData))))
#define ADD_NODE(edge)                                                                                                 \
    CUresult (*)(CUgraphNode *, CUgraph, const CUgraphNode *, const edge *, size_t, CUgraphNodeParams *)

#define TYPEDEF_LEGACY(prefix) prefix
#define TYPEDEF_PER_THREAD(prefix) prefix##_ptsz

#define CHECK_HOOK(symbol, name, since, stream, parameters)                                                            \
    _Static_assert(MATCHES(parameters, __typeof__(&symbol)), #symbol " in cuda.h");                                    \
    _Static_assert(MATCHES(parameters, TYPEDEF_##stream(PFN_##name##_v##since)), #symbol " in cudaTypedefs.h");
CUDA_HOOKS(CHECK_HOOK)
#endif

#define CHECK_CALL(symbol, parameters)                                                                                 \
    _Static_assert(SAME_TYPE(symbol##_call, __typeof__(symbol)), #symbol " in cuda.h");
CUDA_CALLS(CHECK_CALL)
