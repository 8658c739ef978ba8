#include "client/ctl/top/frame.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/ctl/figures.h"
#include "client/ctl/jobs.h"
#include "client/ctl/tenants.h"
#include "client/ctl/turns.h"

enum list_index {
    JOBS,
    CLIENTS,
    BUNDLES,
    CHANNELS,
    LIST_COUNT
};

/* Told apart by their marks, so that colour is never needed. */
static const struct segment {
    const char *name;
    char mark;
    int colour;
} segments[] = {{"leased", '#', 32}, {"bundles", '=', 34}, {"channels", '~', 35}, {"jobs", '+', 36}, {"idle", '.', 33}};

static void put_marks(FILE *out, const struct segment *segment, uint64_t count, bool colour)
{
    if (colour)
        fprintf(out, "\033[%dm", segment->colour);
    while (count--)
        putc(segment->mark, out);
    if (colour)
        fputs("\033[m", out);
}

static void print_bar(FILE *out, const Wire__DeviceStats *device, unsigned length, bool colour)
{
    uint64_t bytes[] = {device->leased_bytes, device->bundle_bytes, device->channel_bytes, device->job_bytes,
                        device->idle_bytes + device->freeing_bytes};
    double whole = (double)max_u64(max_u64(device->device->limit, device->reserved_bytes), 1);
    uint64_t sum = 0, drawn = 0;

    putc('[', out);
    for (size_t i = 0; i < ARRAY_SIZE(segments); i++) {
        sum += bytes[i];
        uint64_t reach = (uint64_t)((double)sum / whole * length);
        reach = min_u64(max_u64(reach, drawn + (bytes[i] > 0)), length);
        put_marks(out, &segments[i], reach - drawn, colour);
        drawn = reach;
    }
    fprintf(out, "%*s] ", (int)(length - drawn), "");
}

/* Returns the number of lines. */
static size_t print_devices(FILE *out, const Wire__Stats *stats, struct frame_style style)
{
    enum {
        BESIDE_BAR = 42,
        SHORTEST_BAR = 8,
        LONGEST_BAR = 60
    };
    unsigned length = (unsigned)min_u64(excess(style.width ? style.width : 80, BESIDE_BAR), LONGEST_BAR);

    for (size_t i = 0; i < stats->n_devices; i++) {
        const Wire__DeviceStats *device = stats->devices[i];
        double share = (double)device->reserved_bytes / (double)max_u64(device->device->limit, 1);
        char name[16];

        fprintf(out, "%-8s", text_printable(name, sizeof(name), device->device->name));
        if (*device->device->unavailable) {
            fprintf(out, " unavailable, %s kept\n", size_text(device->reserved_bytes).chars);
            continue;
        }
        if (length >= SHORTEST_BAR)
            print_bar(out, device, length, style.colour);
        fprintf(out, "%3.0f%%  %s of %s\n", 100 * share, size_text(device->reserved_bytes).chars,
                size_text(device->device->limit).chars);
    }
    if (length >= SHORTEST_BAR) {
        fprintf(out, "%7s", "");
        for (size_t i = 0; i < ARRAY_SIZE(segments); i++) {
            fputs("  ", out);
            put_marks(out, &segments[i], 1, style.colour);
            fprintf(out, " %s", segments[i].name);
        }
    }
    putc('\n', out);

    size_t lines = stats->n_devices + 1;
    for (size_t i = 0; i < stats->n_devices; i++) {
        device_print_turns(out, stats->devices[i]);
        lines += device_has_turns(stats->devices[i]);
    }
    return lines;
}

static int larger_bundle_first(const void *left, const void *right)
{
    const gpupool_bundle_info *a = left, *b = right;

    if (a->reserved_bytes != b->reserved_bytes)
        return a->reserved_bytes > b->reserved_bytes ? -1 : 1;
    return strcmp(a->name, b->name);
}

/* Where bundles take turns, it matters more who holds them than how old they are. */
static struct table bundles_table(const gpupool_bundle_listing *listing, size_t n)
{
    bool with_turns = listing_has(listing, bundle_takes_turns);
    struct table table = table_new(with_turns ? "~BUNDLE,USER,DEVICE,STATE,>SIZE,>SWITCHES,~HOLDERS"
                                              : "~BUNDLE,USER,DEVICE,STATE,>SIZE,>HOLDERS,>AGE");
    gpupool_bundle_info *bundles = must(calloc(listing->count, sizeof(*bundles)));

    for (size_t i = 0; i < listing->count; i++)
        bundles[i] = *listing->bundles[i];
    qsort(bundles, listing->count, sizeof(*bundles), larger_bundle_first);
    for (size_t i = 0; i < n; i++) {
        table_cell(&table, "%s", bundles[i].name);
        table_cell(&table, "%s", user_text(bundles[i].owner).chars);
        table_cell(&table, "%s", bundles[i].device_name);
        table_bundle_state(&table, &bundles[i]);
        table_size(&table, bundles[i].reserved_bytes);
        if (with_turns) {
            char *holders = holders_text(&bundles[i]);
            table_switches(&table, &bundles[i]);
            table_cell(&table, "%s", holders);
            free(holders);
        } else {
            table_cell(&table, "%zu", bundles[i].n_holders);
            table_cell(&table, "%s", age_text(bundles[i].age_ms).chars);
        }
    }
    free(bundles);
    return table;
}

static struct table channels_table(const gpupool_channel_info *channels, size_t n)
{
    struct table table = table_new("~CHANNEL,USER,>SIZE,>PROD,>CONS,>IN FLIGHT,>SENT,>SKIPPED");

    for (size_t i = 0; i < n; i++) {
        table_cell(&table, "%s", channels[i].name);
        table_cell(&table, "%s", user_text(channels[i].uid).chars);
        table_size(&table, channels[i].bytes);
        table_cell(&table, "%zu", channels[i].n_producers);
        table_cell(&table, "%zu", channels[i].n_consumers);
        table_cell(&table, "%" PRIu64 "/%" PRIu64, channels[i].in_flight, channels[i].cells);
        table_cell(&table, "%" PRIu64, channels[i].sent);
        table_cell(&table, "%" PRIu64, channels[i].skipped);
    }
    return table;
}

/* Deals the lines out in turn, so that a long list cannot push the others off the screen. */
static void deal_lines(const size_t wanted[LIST_COUNT], size_t room, size_t lines[LIST_COUNT])
{
    for (size_t i = 0; i < LIST_COUNT; i++) {
        lines[i] = min_u64(wanted[i], 2);
        room = excess(room, wanted[i] ? lines[i] + 2 : 0); /* with a gap and the headings */
    }
    for (size_t before = 0; room != before;) {
        before = room;
        for (size_t i = 0; i < LIST_COUNT && room > 0; i++) {
            if (lines[i] < wanted[i]) {
                lines[i]++;
                room--;
            }
        }
    }
}

void frame_print(FILE *out, const struct snapshot *snapshot, struct frame_style style)
{
    const Wire__Stats *stats = snapshot->stats;
    const Wire__Clients *clients = snapshot->clients;
    size_t counts[LIST_COUNT] = {jobs_count_rows(clients), clients_count_rows(clients), snapshot->bundles->count,
                                 snapshot->n_channels};
    size_t n_clients = excess(stats->clients, clients->n_clients - counts[CLIENTS]); /* without the runners */
    size_t lines[LIST_COUNT];

    fputs("gpupool: ", out);
    if (clients->n_jobs > 0)
        fprintf(out, "%zu job%s, ", clients->n_jobs, plural(clients->n_jobs));
    fprintf(out, "%zu client%s, %zu bundle%s, %zu channel%s; up %s\n", n_clients, plural(n_clients), counts[BUNDLES],
            plural(counts[BUNDLES]), counts[CHANNELS], plural(counts[CHANNELS]), age_text(stats->uptime_ms).chars);
    size_t above = 1 + print_devices(out, stats, style);
    deal_lines(counts, style.height ? excess(style.height, above) : SIZE_MAX, lines);

    for (size_t i = 0; i < LIST_COUNT; i++) {
        size_t shown = lines[i] < counts[i] ? lines[i] - 1 : counts[i];
        if (shown == 0)
            continue;
        struct table table = i == JOBS      ? jobs_table(clients, shown, false)
                             : i == CLIENTS ? clients_table(clients, shown, stats, false)
                             : i == BUNDLES ? bundles_table(snapshot->bundles, shown)
                                            : channels_table(snapshot->channels, shown);
        putc('\n', out);
        table_print(&table, out, style.width);
        if (shown < counts[i])
            fprintf(out, "... and %zu more\n", counts[i] - shown);
    }
}
