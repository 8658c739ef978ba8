/* Contexts. Their memory is static, so a pointer to a destroyed one can still be asked whether it is alive. */
#ifndef FAKECUDA_CONTEXT_H
#define FAKECUDA_CONTEXT_H

#include "tests/fakecuda/call.h"

struct context {
    bool alive;
    int ordinal, gpu;
    unsigned retains; /* of a primary context; of another, its uses by cuCtxAttach */
    unsigned flags;   /* from cuCtxSetFlags; they have no effect */
    uint64_t id;
    uint64_t peers; /* a bit for each context whose memory this one's kernels may use */
    CUresult sticky_error;
    struct stream *legacy_stream; /* made at first use */
};

struct context *context_current(void); /* may be NULL, or dead */
CUresult context_check(const struct context *context);
CUresult context_find(CUcontext handle, struct context **out); /* a primary context may be dead */
bool context_has_peer(const struct context *context, const struct context *peer);
/* The wait that some calls make on the side: it spoils the context's captures, and the call goes on. */
void context_wait_implicitly(const struct context *context);

#endif
