#include "daemon/driver/pin.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/backend/host.h"
#include "common/map.h"
#include "daemon/log.h"

struct pin {
    struct map_link link;
    struct gpu_context context;
    char *base;
    uint64_t mapped, pinned; /* bytes from the base */
    bool refused;
};

static struct map pins;

/*
 * The mapping is shared, since from Linux 6.2 on a lasting pin of a private mapping makes a copy of every page. It is
 * of a read-only descriptor, which every kernel maps whatever the seals, and which stands in the way of none.
 */
static int map_node(struct pin *pin, int fd, struct error *err)
{
    struct stat file;
    int read_only;

    int rc = host_reopen_read_only(fd, &read_only, err);
    if (rc != 0)
        return rc;
    void *base = fstat(read_only, &file) < 0 ? MAP_FAILED
                                             : mmap(NULL, (size_t)file.st_size, PROT_READ, MAP_SHARED, read_only, 0);
    if (base == MAP_FAILED) {
        rc = error_errno(err, "cannot map it");
    } else {
        pin->base = base;
        pin->mapped = (uint64_t)file.st_size;
    }
    close(read_only);
    return rc;
}

static int grow(struct pin *pin, int fd, struct error *err)
{
    int rc = pin->base ? 0 : map_node(pin, fd, err);
    if (rc != 0)
        return rc;

    uint64_t size = min_u64(PIN_SLICE, pin->mapped - pin->pinned);
    rc = pin->context.gpu->ops->pin(&pin->context, pin->base + pin->pinned, size, true, err);
    if (rc == 0)
        pin->pinned += size;
    return rc;
}

/* Says whether nothing is mapped any more. */
static bool shrink(struct pin *pin)
{
    if (pin->pinned > 0) {
        pin->pinned = (pin->pinned - 1) / PIN_SLICE * PIN_SLICE;
        pin->context.gpu->ops->unpin(&pin->context, pin->base + pin->pinned);
    }
    if (pin->mapped > pin->pinned)
        munmap(pin->base + pin->pinned, pin->mapped - pin->pinned);
    pin->mapped = pin->pinned;
    return pin->mapped == 0;
}

static struct pin *pin_find(uint64_t node)
{
    return map_get(&pins, node, struct pin, link);
}

static struct pin *pin_new(const struct gpu_context *context, uint64_t node)
{
    struct pin *pin = calloc(1, sizeof(*pin));

    if (pin) {
        pin->context = *context;
        map_insert(&pins, &pin->link, node);
    }
    return pin;
}

enum pin_answer pin_slice(const struct gpu_context *context, uint64_t node, int fd, uint64_t offset, const char **out)
{
    struct pin *pin = pin_find(node);
    struct error err;

    if (!pin && context->gpu->pins_read_only)
        pin = pin_new(context, node);
    if (!pin)
        return PIN_REFUSED;
    if (!pin->refused && offset == pin->pinned && grow(pin, fd, &err) != 0) {
        log_info("host node %" PRIu64 " cannot be pinned, so loading it is slower: %s", node, err.text);
        pin->refused = true;
    }
    /* If lockable memory has run out, the copy that takes over needs some of it back. */
    if (pin->refused)
        return shrink(pin) ? PIN_REFUSED : PIN_UNDOING;
    *out = pin->base + offset;
    return PIN_READY;
}

bool pin_shrink(uint64_t node)
{
    struct pin *pin = pin_find(node);

    if (!pin)
        return true;
    /* Its mapping is shorter from now on, so it cannot grow again. */
    pin->refused = true;
    if (!shrink(pin))
        return false;
    map_remove(&pins, &pin->link);
    free(pin);
    return true;
}

void pins_drop(void)
{
    for (struct map_link *link; (link = map_next(&pins, NULL));)
        pin_shrink(link->key);
}
