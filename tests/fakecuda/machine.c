#include "tests/fakecuda/machine.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/ledger.h"

enum {
    MUTEX_BYTE = MAX_PROCESSES
};

struct machine *machine;

static char folder[PATH_MAX - 64];
static int state_fd = -1;
static struct process *self;

int machine_open(const char *name, int flags)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof(path), "%s/%s", folder, name);

    /* Opening comes first: in a sticky folder the kernel may refuse O_CREAT on another user's file. */
    int fd = open(path, (flags & ~O_CREAT) | O_CLOEXEC);
    if (fd < 0 && errno == ENOENT && (flags & O_CREAT)) {
        fd = open(path, flags | O_CLOEXEC, 0666);
        if (fd >= 0)
            (void)fchmod(fd, 0666);
    }
    return fd;
}

/* Tests close descriptors 0 to 2 to see whether gpupool takes their place, so the fake must not take it first. */
int above_standard_streams(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

void machine_unlink(const char *name)
{
    char path[PATH_MAX];
    (void)snprintf(path, sizeof(path), "%s/%s", folder, name);
    (void)unlink(path);
}

static void set_lock(unsigned byte, short type)
{
    struct flock lock = {.l_type = type, .l_start = byte, .l_len = 1};
    while (fcntl(state_fd, F_SETLKW, &lock) != 0) {
        if (errno != EINTR)
            fatal("cannot lock the shared state: %s", strerror(errno));
    }
}

void machine_lock(void)
{
    set_lock(MUTEX_BYTE, F_WRLCK);
}

void machine_unlock(void)
{
    set_lock(MUTEX_BYTE, F_UNLCK);
}

struct process *machine_self(void)
{
    return self;
}

unsigned machine_own_slot(void)
{
    return (unsigned)(self - machine->processes);
}

bool machine_is_alive(unsigned slot)
{
    if (&machine->processes[slot] == self)
        return true;
    struct flock lock = {.l_type = F_WRLCK, .l_start = slot, .l_len = 1};
    return machine->processes[slot].present && fcntl(state_fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

unsigned machine_contexts(int gpu, bool count_own)
{
    unsigned count = 0;
    for (unsigned slot = 0; slot < MAX_PROCESSES; slot++) {
        const struct process *process = &machine->processes[slot];
        if (process->contexts[gpu] > 0 && (count_own || process != self) && machine_is_alive(slot))
            count += process->contexts[gpu];
    }
    return count;
}

/* Tests name a daemon, and mean the children that call the driver for it. */
static bool is_driver_process(void)
{
    return strcmp(program_invocation_short_name, "gpupoold-driver") == 0;
}

/* Slots are taken in turn, so that a dead process's counts can be read for a while. */
static void take_slot(void)
{
    ledger_sweep();
    for (unsigned tries = 0; tries < MAX_PROCESSES; tries++) {
        unsigned slot = machine->next_process++ % MAX_PROCESSES;
        if (machine->processes[slot].present)
            continue;
        set_lock(slot, F_WRLCK);
        self = &machine->processes[slot];
        *self = (struct process){.pid = is_driver_process() ? getppid() : getpid(), .serial = ++machine->last_id};
        self->for_parent = is_driver_process();
        self->present = true;
        return;
    }
    fatal("more than %d processes use the driver", MAX_PROCESSES);
}

static bool map_state(void)
{
    if (ftruncate(state_fd, sizeof(*machine)) != 0)
        return false;
    void *state = mmap(NULL, sizeof(*machine), PROT_READ | PROT_WRITE, MAP_SHARED, state_fd, 0);
    if (state == MAP_FAILED)
        return false;
    (void)madvise(state, sizeof(*machine), MADV_RANDOM);
    machine = state;
    return true;
}

bool machine_join(void)
{
    if (self)
        return true;
    const char *name = getenv("FAKECUDA_DIR");
    if (!name)
        return false;
    (void)snprintf(folder, sizeof(folder), "%s", name);
    state_fd = above_standard_streams(machine_open("state", O_RDWR | O_CREAT));
    if (state_fd < 0 || !map_state()) {
        machine_forget();
        return false;
    }
    machine_lock();
    take_slot();
    machine_unlock();
    return true;
}

void machine_forget(void)
{
    if (state_fd >= 0)
        close(state_fd);
    if (machine)
        munmap(machine, sizeof(*machine));
    state_fd = -1;
    machine = NULL;
    self = NULL;
}
