/* Arrays and mipmapped arrays. They take memory as cuMemAlloc would for their texels, but nothing can copy to them. */
#ifndef FAKECUDA_ARRAY_H
#define FAKECUDA_ARRAY_H

#include "tests/fakecuda/context.h"

void array_free_all_of(const struct context *context);

#endif
