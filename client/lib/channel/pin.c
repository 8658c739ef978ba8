#include "client/lib/channel/pin.h"

#include <pthread.h>
#include <stdlib.h>

#include "common/list.h"

struct pin {
    struct list link;
    struct gpu_context context;
    void *base;
    unsigned references;
};

/* A forked child never comes here: it cannot use a driver that its parent has started. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct list pins = {&pins, &pins};

static struct pin *find(const void *base)
{
    list_for_each(struct pin, pin, &pins, link)
        if (pin->base == base)
            return pin;
    return NULL;
}

static int add(struct gpu *gpu, void *base, size_t size, bool read_only, struct error *err)
{
    struct pin *pin = malloc(sizeof(*pin));
    if (!pin)
        return error_no_heap(err);

    *pin = (struct pin){.base = base, .references = 1};
    int rc = gpu->ops->primary_context(gpu, true, &pin->context, err);
    if (rc == 0)
        rc = gpu->ops->pin(&pin->context, base, size, read_only, err);
    if (rc != 0) {
        free(pin);
        return rc;
    }
    list_append(&pins, &pin->link);
    return 0;
}

int pin_get(struct gpu *gpu, void *base, size_t size, bool read_only, struct error *err)
{
    int rc = 0;

    pthread_mutex_lock(&lock);
    struct pin *pin = find(base);
    if (pin)
        pin->references++;
    else
        rc = add(gpu, base, size, read_only, err);
    pthread_mutex_unlock(&lock);
    return rc;
}

void pin_put(void *base)
{
    pthread_mutex_lock(&lock);
    struct pin *pin = find(base);
    bool last = --pin->references == 0;
    if (last)
        list_remove(&pin->link);
    pthread_mutex_unlock(&lock);
    /* Without the lock, which a background thread may want, as this waits for the GPU. */
    if (last) {
        pin->context.gpu->ops->unpin(&pin->context, base);
        free(pin);
    }
}
