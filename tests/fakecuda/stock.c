#include "tests/fakecuda/stock.h"

#include "tests/fakecuda/ledger.h"

static bool charge(struct stock *stock, uint64_t size)
{
    if (size == 0) {
        ledger_release(stock->entry);
        stock->entry = NULL;
        return true;
    }
    if (stock->entry)
        return ledger_recharge(stock->entry, size);
    stock->entry = ledger_add(stock->gpu, 0, size);
    return stock->entry;
}

CUresult stock_resize(struct stock *stock, uint64_t size)
{
    if (stock->gpu != NO_GPU && size != stock->size) {
        machine_lock();
        bool fits = charge(stock, size);
        machine_unlock();
        REQUIRE(fits, CUDA_ERROR_OUT_OF_MEMORY);
    }
    stock->size = size;
    return CUDA_SUCCESS;
}
