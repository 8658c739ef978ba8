/* A stock is GPU memory that is charged to this process but holds no bytes: what a pool or an array has taken. */
#ifndef FAKECUDA_STOCK_H
#define FAKECUDA_STOCK_H

#include "tests/fakecuda/location.h"

struct stock {
    int gpu; /* with NO_GPU it is host memory, which is not charged */
    uint64_t size;
    struct entry *entry; /* NULL while nothing is charged */
};

/* Shrinking never fails. A stock of size 0 needs no other cleaning up. */
CUresult stock_resize(struct stock *stock, uint64_t size);

#endif
