#include "client/ctl/turns.h"

#include <inttypes.h>

const char *holder_state_name(gpupool_holder_state state)
{
    static const char *const names[] = {
        [GPUPOOL_HOLDER_AWAKE] = "awake",
        [GPUPOOL_HOLDER_ASLEEP] = "asleep",
        [GPUPOOL_HOLDER_WAITING] = "waiting",
        [GPUPOOL_HOLDER_SILENT] = "silent",
    };

    return (size_t)state < ARRAY_SIZE(names) ? names[state] : "unknown";
}

size_t bundle_count_holders(const gpupool_bundle_info *bundle, gpupool_holder_state state)
{
    size_t count = 0;

    for (size_t i = 0; i < bundle->n_holders; i++)
        count += bundle->holders[i].state == state;
    return count;
}

bool bundle_takes_turns(const gpupool_bundle_info *bundle)
{
    return (bundle->flags & GPUPOOL_BUNDLE_SPILLABLE && strcmp(bundle->device_name, "host") != 0) ||
           bundle_count_holders(bundle, GPUPOOL_HOLDER_AWAKE) < bundle->n_holders;
}

static void print_holder(FILE *out, const gpupool_bundle_holder *holder, bool with_state)
{
    fputs(holder->pid != 0 || *holder->label ? holder->label : "another user's process", out);
    if (holder->pid == 0 && !with_state)
        return;
    fputs(" (", out);
    if (holder->pid != 0)
        fprintf(out, "pid %" PRIu32 "%s", holder->pid, with_state ? ", " : "");
    if (with_state)
        fputs(holder_state_name(holder->state), out);
    if (holder->state == GPUPOOL_HOLDER_WAITING)
        fprintf(out, " %s", duration_text(holder->waiting_ms * NS_PER_MS).chars);
    fputc(')', out);
}

enum {
    RANKS = 4
};

static unsigned rank_of(gpupool_holder_state state)
{
    return state == GPUPOOL_HOLDER_SILENT    ? 0
           : state == GPUPOOL_HOLDER_WAITING ? 1
           : state == GPUPOOL_HOLDER_AWAKE   ? 2
                                             : 3;
}

char *holders_text(const gpupool_bundle_info *bundle)
{
    bool with_state = bundle_takes_turns(bundle);
    char *text = NULL;
    size_t size, printed = 0;
    FILE *out = must(open_memstream(&text, &size));

    for (unsigned rank = 0; rank < RANKS; rank++) {
        for (size_t i = 0; i < bundle->n_holders; i++) {
            if (rank_of(bundle->holders[i].state) != rank)
                continue;
            fputs(printed++ > 0 ? ", " : "", out);
            print_holder(out, &bundle->holders[i], with_state);
        }
    }
    if (printed == 0)
        fputc('-', out);
    fclose(out);
    return must(text);
}

bool listing_has(const gpupool_bundle_listing *listing, bool (*holds)(const gpupool_bundle_info *))
{
    for (size_t i = 0; i < listing->count; i++)
        if (holds(listing->bundles[i]))
            return true;
    return false;
}

bool bundle_has_switched(const gpupool_bundle_info *bundle)
{
    return bundle->switches > 0;
}

void table_switches(struct table *table, const gpupool_bundle_info *bundle)
{
    if (bundle_has_switched(bundle))
        table_cell(table, "%" PRIu64 " in %s", bundle->switches, duration_text(bundle->switch_ns).chars);
    else
        table_cell(table, "-");
}

bool device_has_turns(const Wire__DeviceStats *device)
{
    return device->switches || device->evictions || device->waiting_wakes;
}

void device_print_turns(FILE *out, const Wire__DeviceStats *device)
{
    struct text mean = {""};

    if (!device_has_turns(device))
        return;
    if (device->wakes)
        snprintf(mean.chars, sizeof(mean.chars), ", mean wake %.16s",
                 duration_text(device->wake_ns / device->wakes).chars);
    print_line(out, "%s: %" PRIu64 " switch%s in %s, %" PRIu64 " eviction%s%s, %" PRIu64 " waiting",
               device->device->name, device->switches, device->switches == 1 ? "" : "es",
               duration_text(device->switch_ns).chars, device->evictions, plural(device->evictions), mean.chars,
               device->waiting_wakes);
}
