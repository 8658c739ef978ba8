/* Contexts. Their memory is static, so a pointer to a destroyed one can still be asked whether it is alive. */
#ifndef FAKECUDA_CONTEXT_H
#define FAKECUDA_CONTEXT_H

#include "tests/fakecuda/call.h"

struct context {
    bool alive;
    int ordinal, gpu;
    unsigned retains;
    uint64_t id;
    CUresult sticky_error;
    struct stream *legacy_stream; /* made at first use */
};

struct context *context_current(void); /* may be NULL, or dead */
CUresult context_check(const struct context *context);

#endif
