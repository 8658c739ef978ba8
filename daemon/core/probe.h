/* Asks the driver, or the kernel, how much memory is free. All who ask about one device share its worker's answer. */
#pragma once

#include "daemon/core/device.h"

struct probe {
    /* From the event loop, unless cancelled. `err` is NULL on success. */
    void (*done)(struct probe *probe, uint64_t free_bytes, const struct error *err);
    struct list link;
};

/* The answer is measured after this call. On a GPU that makes a context. */
void probe_start(struct probe *probe, struct device *device);

static inline void probe_cancel(struct probe *probe)
{
    list_remove(&probe->link);
}

/* For device.c. */
int prober_new(struct device *device, struct error *err);
void prober_free(struct prober *prober); /* accepts NULL */
