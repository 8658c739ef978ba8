#include "tests/fakecuda/ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/fakecuda/call.h"

enum {
    HOLDER_WORDS = MAX_PROCESSES / 64,
    PROBES_PER_ALLOCATION = 2
};

struct file_name {
    char text[32];
};

static struct file_name file_name_of(const struct entry *entry)
{
    struct file_name name;
    (void)snprintf(name.text, sizeof(name.text), "block-%" PRIu64, (uint64_t)entry->id);
    return name;
}

int ledger_open_file(const struct entry *entry, int flags)
{
    return machine_open(file_name_of(entry).text, flags);
}

/* The lock belongs to the open file description, so it follows the descriptor and ends with its last close. */
int ledger_export(struct entry *entry)
{
    struct flock lock = {.l_type = F_RDLCK};
    entry->exported = true;
    int fd = ledger_open_file(entry, O_RDWR);
    if (fd >= 0 && fcntl(fd, F_OFD_SETLK, &lock) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}

static bool has_open_descriptor(const struct entry *entry)
{
    int fd = ledger_open_file(entry, O_RDWR);
    if (fd < 0)
        return errno != ENOENT;
    struct flock lock = {.l_type = F_WRLCK};
    bool is_open = fcntl(fd, F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
    close(fd);
    return is_open;
}

static void free_if_unused(struct entry *entry)
{
    unsigned index = (unsigned)(entry - machine->entries);
    if (entry->id == 0)
        return;
    for (unsigned word = 0; word < HOLDER_WORDS; word++) {
        if (entry->holders[word])
            return;
    }
    for (unsigned i = 0; i < machine->late_fill_count; i++) {
        if (machine->late_fills[i].entry == index)
            return;
    }
    if (entry->exported && has_open_descriptor(entry))
        return;

    machine_unlink(file_name_of(entry).text);
    if (index < machine->first_free_entry)
        machine->first_free_entry = index;
    entry->id = 0;
    machine->used[entry->gpu] -= entry->charge;
}

void ledger_sweep(void)
{
    uint64_t alive[HOLDER_WORDS] = {0};
    for (unsigned slot = 0; slot < MAX_PROCESSES; slot++)
        alive[slot / 64] |= (uint64_t)machine_is_alive(slot) << (slot % 64);

    uint64_t used[FAKECUDA_GPUS] = {0};
    for (unsigned i = 0; i < machine->entry_count; i++) {
        struct entry *entry = &machine->entries[i];
        if (entry->id == 0)
            continue;
        for (unsigned word = 0; word < HOLDER_WORDS; word++)
            entry->holders[word] &= alive[word];
        free_if_unused(entry);
        if (entry->id != 0)
            used[entry->gpu] += entry->charge;
    }
    memcpy(machine->used, used, sizeof(used));

    for (unsigned slot = 0; slot < MAX_PROCESSES; slot++) {
        if (machine->processes[slot].present && !(alive[slot / 64] >> (slot % 64) & 1))
            machine->processes[slot].present = false;
    }
}

static bool fits(int gpu, uint64_t charge)
{
    uint64_t total = setting(FAKECUDA_MEMORY_0 + gpu);
    return charge == 0 || (charge <= total && machine->used[gpu] <= total - charge);
}

static struct entry *find_room(int gpu, uint64_t charge)
{
    if (!fits(gpu, charge))
        return NULL;
    while (machine->first_free_entry < MAX_BLOCKS && machine->entries[machine->first_free_entry].id != 0)
        machine->first_free_entry++;
    if (machine->first_free_entry == MAX_BLOCKS)
        return NULL;
    if (machine->entry_count <= machine->first_free_entry)
        machine->entry_count = machine->first_free_entry + 1;
    return &machine->entries[machine->first_free_entry];
}

struct entry *ledger_add(int gpu, uint64_t size, uint64_t charge)
{
    /* Nothing tells us when a descriptor closes, and a huge GPU never fills up to force a sweep. */
    for (unsigned i = 0; i < PROBES_PER_ALLOCATION && machine->entry_count > 0; i++)
        free_if_unused(&machine->entries[machine->next_probe++ % machine->entry_count]);

    struct entry *entry = find_room(gpu, charge);
    if (!entry) {
        ledger_sweep();
        entry = find_room(gpu, charge);
    }
    if (!entry)
        return NULL;
    machine->used[gpu] += charge;
    *entry = (struct entry){.gpu = gpu, .size = size, .charge = charge};
    ledger_hold(entry);
    entry->id = ++machine->last_id;
    return entry;
}

bool ledger_recharge(struct entry *entry, uint64_t charge)
{
    uint64_t before = entry->charge, more = charge - smaller(charge, before);
    if (!fits(entry->gpu, more))
        ledger_sweep();
    if (!fits(entry->gpu, more))
        return false;
    machine->used[entry->gpu] += more;
    entry->charge = charge;
    machine->used[entry->gpu] -= before + more - charge;
    return true;
}

void ledger_hold(struct entry *entry)
{
    unsigned slot = machine_own_slot();
    entry->holders[slot / 64] |= UINT64_C(1) << (slot % 64);
}

void ledger_release(struct entry *entry)
{
    unsigned slot = machine_own_slot();
    entry->holders[slot / 64] &= ~(UINT64_C(1) << (slot % 64));
    free_if_unused(entry);
}

bool ledger_is_held_by(const struct entry *entry, unsigned slot)
{
    return (entry->holders[slot / 64] >> (slot % 64) & 1) && machine_is_alive(slot);
}
