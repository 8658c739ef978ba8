/*
 * The state that processes share: a file in $FAKECUDA_DIR, for which all zeroes is a valid start.
 *
 * Its mutex, and each process's sign of life, are record locks on that file, which the kernel drops at any death and
 * a fork does not copy. Every update is ordered so that stopping halfway leaves at worst a figure that is too high,
 * which the next sweep works out afresh. Callers hold the driver lock.
 */
#ifndef FAKECUDA_MACHINE_H
#define FAKECUDA_MACHINE_H

#include <stdatomic.h>
#include <stdbool.h>

#include "tests/fakecuda/fakecuda.h"

enum {
    MAX_PROCESSES = 512,
    MAX_BLOCKS = 1 << 17,
    MAX_CALLS = 192,
    MAX_FAULTS = 32,
    MAX_LATE_FILLS = 64,
    MAX_SHARED_EVENTS = 1 << 15,
};

struct process {
    _Atomic bool present;
    bool for_parent; /* the pid is its parent's */
    pid_t pid;
    uint64_t serial; /* never reused, unlike the pid and the slot */
    unsigned contexts[FAKECUDA_GPUS];
    uint64_t calls[MAX_CALLS];
    struct fakecuda_copied copied;
};

/* One allocation. It lasts while a live process holds it, an exported descriptor is open, or a late fill waits. */
struct entry {
    _Atomic uint64_t id; /* 0 while the entry is free */
    uint64_t charge;
    uint64_t size;
    int gpu;
    bool exported, rdma_capable;
    bool on_host;     /* its GPU is then 0, and its charge too */
    uint64_t owner;   /* the serial of the process whose IPC handle opens it; 0 once that has freed it */
    uint64_t address; /* in that process */
    uint64_t holders[MAX_PROCESSES / 64];
};

struct fault {
    pid_t pid;
    int call; /* an index, or -1 for any */
    unsigned nth, onward, delay_ms, gently, sticky;
    int error;
    _Atomic uint64_t seen;
};

struct late_fill {
    unsigned entry;
    unsigned char value;
    uint64_t offset, size;
};

struct shared_event {
    _Atomic uint32_t recorded, completed;
};

struct machine {
    uint64_t last_id;
    _Atomic uint64_t overrides[FAKECUDA_SETTINGS]; /* the value plus one */
    _Atomic unsigned fault_count, late_fill_count, shared_event_count;
    _Atomic uint64_t faults_struck;
    _Atomic bool freed_under_importer;
    struct fault faults[MAX_FAULTS];
    struct late_fill late_fills[MAX_LATE_FILLS];
    struct shared_event shared_events[MAX_SHARED_EVENTS];
    unsigned next_process;
    struct process processes[MAX_PROCESSES];
    uint64_t used[FAKECUDA_GPUS]; /* exact after a sweep, otherwise perhaps too high */
    unsigned entry_count, first_free_entry, next_probe;
    struct entry entries[MAX_BLOCKS];
};

extern struct machine *machine;

bool machine_join(void);   /* repeatable; false without a usable $FAKECUDA_DIR */
void machine_forget(void); /* in a forked child */
int machine_open(const char *name, int flags);
int above_standard_streams(int fd); /* takes it; for a descriptor that stays open */
void machine_unlink(const char *name);
void machine_lock(void);
void machine_unlock(void);
struct process *machine_self(void);
unsigned machine_own_slot(void);
bool machine_is_alive(unsigned slot);
unsigned machine_contexts(int gpu, bool count_own); /* with the machine locked */

void settings_read_environment(void); /* until then, each use of a setting reads its variable */
uint64_t setting(enum fakecuda_setting which);

#endif
