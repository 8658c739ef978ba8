#include "daemon/core/ledger.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/map.h"
#include "common/units.h"
#include "daemon/store/connection.h"

#define LEDGER_NAME "ledger"
#define LEDGER_MAGIC "gpupool"
#define KEY_PREFIX "fd-"

enum {
    LEDGER_VERSION = 1,
    NAME_SIZE = sizeof(KEY_PREFIX) + 16,
};

_Static_assert(LEDGER_MAX_CAPACITY <= (131072 - 256) / NAME_SIZE, "the names fit in one variable");

/* In the place of slot 0. */
struct header {
    char magic[8];
    uint32_t version;
};

struct slot {
    uint32_t size; /* 0 if free */
    uint8_t record[LEDGER_MAX_RECORD];
};

struct entry {
    struct map_link link;
    int fd;            /* passed by the store and not yet taken, or -1 */
    uint64_t position; /* in the outbox */
};

struct ledger {
    int fd; /* -1 without a store */
    unsigned capacity;
    bool inherited, restoring, frozen;
    int shortage; /* the errno that stopped the restoring */
    struct map entries;
    struct outbox *outbox;
    const struct store_connection *store; /* NULL under systemd */

    ledger_slot last_slot;
    ledger_slot *free_slots; /* has room for every slot, so that erasing cannot fail */
    size_t n_free, free_capacity;
};

static bool is_frozen(struct ledger *ledger)
{
    if (ledger->restoring && !ledger->shortage &&
        (errno == ENOMEM || errno == ENOSPC || errno == ENOBUFS || errno == EMFILE || errno == ENFILE))
        ledger->shortage = errno;
    return ledger->frozen || ledger->shortage;
}

static bool is_live(struct ledger *ledger)
{
    return !is_frozen(ledger) && ledger->fd >= 0;
}

static off_t slot_offset(ledger_slot slot)
{
    return (off_t)slot * (off_t)sizeof(struct slot);
}

/* Without FDPOLL=0 systemd drops a pidfd when its process exits. */
static int send_to_store(struct ledger *ledger, const char *name, int fd, struct error *err)
{
    char state[64];

    snprintf(state, sizeof(state), "FDSTORE=1\nFDPOLL=0\nFDNAME=%s", name);
    return outbox_send_fd(ledger->outbox, state, fd, err);
}

static struct entry *add_entry(struct ledger *ledger, uint64_t key)
{
    struct entry *entry = malloc(sizeof(*entry));

    if (entry) {
        entry->fd = -1;
        entry->position = 0;
        map_insert(&ledger->entries, &entry->link, key);
    }
    return entry;
}

static int reserve_slots(struct ledger *ledger, size_t count, struct error *err)
{
    if (count <= ledger->free_capacity)
        return 0;
    ledger_slot *grown = reallocarray(ledger->free_slots, 2 * count, sizeof(*grown));
    if (!grown)
        return error_no_heap(err);
    ledger->free_slots = grown;
    ledger->free_capacity = 2 * count;
    return 0;
}

/* systemd sets FDSTORE from version 254 on. For older ones the unit sets GPUPOOL_FDSTORE. */
static unsigned store_capacity(void)
{
    const char *text = getenv("FDSTORE") ? getenv("FDSTORE") : getenv("GPUPOOL_FDSTORE");
    struct error ignored;
    uint64_t count;

    if (!text || !getenv("NOTIFY_SOCKET") || parse_count(text, UINT32_MAX, &count, &ignored) != 0)
        return 0;
    return (unsigned)min_u64(count, LEDGER_MAX_CAPACITY);
}

static int create_file(struct ledger *ledger, struct error *err)
{
    const struct header header = {.magic = LEDGER_MAGIC, .version = LEDGER_VERSION};

    ledger->fd = memfd_create("gpupool-ledger", MFD_CLOEXEC);
    if (ledger->fd < 0 || pwrite(ledger->fd, &header, sizeof(header), 0) != sizeof(header))
        return error_errno(err, "cannot make the restart record");
    return send_to_store(ledger, LEDGER_NAME, ledger->fd, err);
}

static int read_file(struct ledger *ledger, struct error *err)
{
    uint8_t record[LEDGER_MAX_RECORD];
    struct header header = {0};
    struct stat file;
    const char *stopping = ledger->store ? "a stop of the store program" : "`systemctl stop gpupoold`";

    if (fstat(ledger->fd, &file) < 0 || pread(ledger->fd, &header, sizeof(header), 0) < 0)
        return error_errno(err, "cannot read the restart record");
    if (memcmp(header.magic, LEDGER_MAGIC, sizeof(header.magic)) != 0 || header.version == 0 ||
        file.st_size > slot_offset(INT32_MAX))
        return error_set(err, GPUPOOL_E_INVALID, "the restart record is damaged, and was left as it is; %s drops it",
                         stopping);
    if (header.version > LEDGER_VERSION)
        return error_set(err, GPUPOOL_E_INVALID,
                         "the restart record has format %u and this gpupoold reads up to %d, so it was left as it is; "
                         "install the newer gpupoold again, or drop all bundles and channels with %s",
                         header.version, LEDGER_VERSION, stopping);

    ledger->last_slot = (ledger_slot)((size_t)(file.st_size - 1) / sizeof(struct slot));
    int rc = reserve_slots(ledger, ledger->last_slot, err);
    for (ledger_slot slot = ledger->last_slot; rc == 0 && slot > 0; slot--) {
        size_t size;
        rc = ledger_read(ledger, slot, record, &size, err);
        if (rc == 0 && size == 0)
            ledger->free_slots[ledger->n_free++] = slot;
    }
    return rc;
}

bool ledger_is_own_name(const char *name)
{
    return strcmp(name, LEDGER_NAME) == 0 || strncmp(name, KEY_PREFIX, strlen(KEY_PREFIX)) == 0;
}

static int take_passed(struct ledger *ledger, struct passed_fds *passed, struct error *err)
{
    for (int i = 0; i < passed->n; i++) {
        const char *name = passed->names[i];
        int *home = NULL;

        if (strcmp(name, LEDGER_NAME) == 0 && ledger->fd < 0) {
            home = &ledger->fd;
        } else if (strncmp(name, KEY_PREFIX, strlen(KEY_PREFIX)) == 0) {
            uint64_t key = strtoull(name + strlen(KEY_PREFIX), NULL, 16);
            if (map_find(&ledger->entries, key))
                continue;
            struct entry *entry = add_entry(ledger, key);
            if (!entry)
                return error_no_heap(err);
            home = &entry->fd;
        }
        if (home) {
            *home = passed->fds[i];
            passed->fds[i] = -1;
        }
    }
    return 0;
}

int ledger_open(struct passed_fds *passed, struct ledger **out, struct error *err)
{
    struct ledger *ledger = calloc(1, sizeof(*ledger));

    if (!ledger)
        return error_no_heap(err);
    ledger->fd = -1;
    ledger->store = passed->store;
    ledger->capacity = passed->store ? store_connection_capacity(passed->store) : store_capacity();

    int rc = outbox_new(ledger->capacity, &ledger->outbox, err);
    if (rc == 0) {
        outbox_use_store(ledger->outbox, passed->store);
        rc = take_passed(ledger, passed, err);
    }
    ledger->inherited = ledger->fd >= 0;
    if (rc == 0 && ledger->inherited)
        rc = read_file(ledger, err);
    else if (rc == 0 && ledger->capacity > 0)
        rc = create_file(ledger, err);
    if (rc != 0) {
        ledger_free(ledger);
        return rc;
    }
    *out = ledger;
    return 0;
}

void ledger_free(struct ledger *ledger)
{
    if (!ledger)
        return;
    outbox_free(ledger->outbox);
    map_for_each(struct entry, entry, &ledger->entries, link) {
        if (entry->fd >= 0)
            close(entry->fd);
        free(entry);
    }
    map_clear(&ledger->entries);
    if (ledger->fd >= 0)
        close(ledger->fd);
    free(ledger->free_slots);
    free(ledger);
}

void ledger_freeze(struct ledger *ledger)
{
    struct error ignored; /* ledger_free() tries again, and reports it */

    ledger->frozen = true;
    outbox_flush(ledger->outbox, &ignored);
}

struct outbox *ledger_outbox(const struct ledger *ledger)
{
    return ledger->outbox;
}

bool ledger_is_inherited(const struct ledger *ledger)
{
    return ledger->inherited;
}

unsigned ledger_capacity(const struct ledger *ledger)
{
    return ledger->capacity;
}

unsigned ledger_used(const struct ledger *ledger)
{
    return (unsigned)ledger->entries.count + (ledger->fd >= 0);
}

bool ledger_would_survive(const struct ledger *ledger)
{
    return ledger->capacity > 0 && (!ledger->store || store_connection_is_whole(ledger->store));
}

int ledger_write(struct ledger *ledger, ledger_slot *slot, const void *record, size_t size, struct error *err)
{
    if (!is_live(ledger))
        return 0;
    int rc = reserve_slots(ledger, (size_t)ledger->last_slot + 1, err);
    if (rc != 0)
        return rc;

    struct slot content = {.size = (uint32_t)size};
    memcpy(content.record, record, size);
    ledger_slot chosen = *slot            ? *slot
                         : ledger->n_free ? ledger->free_slots[ledger->n_free - 1]
                                          : ledger->last_slot + 1;
    rc = outbox_write(ledger->outbox, ledger->fd, slot_offset(chosen), &content, sizeof(content), err);
    if (rc != 0)
        return rc;
    if (chosen > ledger->last_slot)
        ledger->last_slot = chosen;
    else if (!*slot)
        ledger->n_free--;
    *slot = chosen;
    return 0;
}

static void erase(struct ledger *ledger, ledger_slot *slot, void (*write_zero)(struct outbox *, int, off_t))
{
    if (*slot && is_live(ledger)) {
        write_zero(ledger->outbox, ledger->fd, slot_offset(*slot));
        ledger->free_slots[ledger->n_free++] = *slot;
    }
    *slot = 0;
}

void ledger_erase(struct ledger *ledger, ledger_slot *slot)
{
    erase(ledger, slot, outbox_write_zero);
}

void ledger_erase_at_once(struct ledger *ledger, ledger_slot *slot)
{
    erase(ledger, slot, outbox_take_back);
}

int ledger_store_fd(struct ledger *ledger, uint64_t key, int fd, struct error *err)
{
    char name[NAME_SIZE];

    if (!is_live(ledger) || map_find(&ledger->entries, key))
        return 0;
    /* systemd would only log that it has dropped it. */
    if (ledger_used(ledger) >= ledger->capacity)
        return error_set(err, GPUPOOL_E_LIMIT,
                         "the descriptor store is full at %u, so this would not survive a restart of the daemon; "
                         "remove bundles or channels, or raise %s (up to %d)",
                         ledger->capacity,
                         ledger->store ? "the store program's open-file limit" : "FileDescriptorStoreMax",
                         LEDGER_MAX_CAPACITY);
    struct entry *entry = add_entry(ledger, key);
    if (!entry)
        return error_no_heap(err);

    snprintf(name, sizeof(name), KEY_PREFIX "%016" PRIx64, key);
    int rc = send_to_store(ledger, name, fd, err);
    if (rc != 0) {
        map_remove(&ledger->entries, &entry->link);
        free(entry);
    }
    return rc;
}

void ledger_drop_fd(struct ledger *ledger, uint64_t key)
{
    struct entry *entry = map_get(&ledger->entries, key, struct entry, link);

    if (is_frozen(ledger) || !entry)
        return;
    outbox_tell(ledger->outbox, "FDSTOREREMOVE=1\nFDNAME=" KEY_PREFIX "%016" PRIx64, key);
    map_remove(&ledger->entries, &entry->link);
    if (entry->fd >= 0)
        close(entry->fd);
    free(entry);
}

void ledger_note_position(struct ledger *ledger, uint64_t key)
{
    struct entry *entry = map_get(&ledger->entries, key, struct entry, link);

    if (entry)
        entry->position = outbox_position(ledger->outbox);
}

bool ledger_has_reached_position(struct ledger *ledger, uint64_t key)
{
    const struct entry *entry = map_get(&ledger->entries, key, struct entry, link);

    return !entry || outbox_has_reached(ledger->outbox, entry->position);
}

void ledger_begin_restore(struct ledger *ledger)
{
    ledger->restoring = true;
    errno = 0;
}

int ledger_check_restore(struct ledger *ledger, struct error *err)
{
    if (!is_frozen(ledger))
        return 0;
    errno = ledger->shortage;
    return error_errno(err,
                       "cannot restore the last run's bundles, channels and sessions, which are left for the next");
}

ledger_slot ledger_last_slot(const struct ledger *ledger)
{
    return ledger->last_slot;
}

int ledger_read(const struct ledger *ledger, ledger_slot slot, uint8_t out[LEDGER_MAX_RECORD], size_t *size,
                struct error *err)
{
    struct slot content = {0};

    if (pread(ledger->fd, &content, sizeof(content), slot_offset(slot)) < 0)
        return error_errno(err, "cannot read the restart record");
    *size = min_u64(content.size, LEDGER_MAX_RECORD);
    memcpy(out, content.record, *size);
    return 0;
}

int ledger_take_fd(struct ledger *ledger, uint64_t key)
{
    struct entry *entry = map_get(&ledger->entries, key, struct entry, link);
    int fd = entry ? entry->fd : -1;

    if (entry)
        entry->fd = -1;
    return fd;
}

int ledger_finish_restore(struct ledger *ledger, struct error *err)
{
    int rc = ledger_check_restore(ledger, err);
    if (rc != 0)
        return rc;

    ledger->restoring = false;
    map_for_each(struct entry, entry, &ledger->entries, link)
        if (entry->fd >= 0)
            ledger_drop_fd(ledger, entry->link.key);
    return 0;
}
