/* The controls of fakecuda.h. */
#include <fcntl.h>
#include <unistd.h>

#include "tests/fakecuda/device.h"
#include "tests/fakecuda/fault.h"
#include "tests/fakecuda/ledger.h"
#include "tests/fakecuda/range.h"

static void enter(void)
{
    pthread_mutex_lock(&driver_lock);
    if (!machine_join())
        fatal("FAKECUDA_DIR must name a folder that this process can write to");
    machine_lock();
}

static void leave(void)
{
    machine_unlock();
    pthread_mutex_unlock(&driver_lock);
}

static void check_gpu(int gpu)
{
    if (gpu < 0 || gpu >= FAKECUDA_GPUS)
        fatal("there is no GPU %d", gpu);
}

void fakecuda_set(enum fakecuda_setting which, uint64_t value)
{
    if (which >= FAKECUDA_SETTINGS)
        fatal("there is no setting %u", which);
    enter();
    machine->overrides[which] = value + 1;
    leave();
}

void fakecuda_inject(const struct fakecuda_fault *fault)
{
    enter();
    if (machine->fault_count == MAX_FAULTS)
        fatal("more than %d faults are injected", MAX_FAULTS);
    fault_init(&machine->faults[machine->fault_count], fault);
    machine->fault_count++;
    leave();
}

uint64_t fakecuda_clear_faults(void)
{
    enter();
    machine->fault_count = 0;
    uint64_t struck = atomic_exchange(&machine->faults_struck, 0);
    leave();
    return struck;
}

static const struct process *latest_process(pid_t pid)
{
    if (pid == FAKECUDA_SELF)
        return machine_self();
    const struct process *latest = NULL;
    for (const struct process *process = machine->processes; process < machine->processes + MAX_PROCESSES; process++) {
        if (process->pid == pid && (!latest || process->serial > latest->serial))
            latest = process;
    }
    return latest;
}

static bool counts_for(const struct process *process, const struct process *latest, pid_t pid)
{
    return process == latest || (process->for_parent && process->pid == pid);
}

uint64_t fakecuda_calls(pid_t pid, const char *call)
{
    int only = call ? call_index(call) : -1;
    uint64_t count = 0;
    enter();
    const struct process *latest = latest_process(pid);
    for (const struct process *process = machine->processes; process < machine->processes + MAX_PROCESSES; process++) {
        if (!counts_for(process, latest, pid))
            continue;
        for (int i = 0; i < MAX_CALLS; i++)
            count += only == -1 || only == i ? process->calls[i] : 0;
    }
    leave();
    return count;
}

struct fakecuda_copied fakecuda_bytes_copied(pid_t pid)
{
    struct fakecuda_copied sum = {0};
    enter();
    const struct process *latest = latest_process(pid);
    for (const struct process *process = machine->processes; process < machine->processes + MAX_PROCESSES; process++) {
        if (!counts_for(process, latest, pid))
            continue;
        sum.to_device += process->copied.to_device;
        sum.to_host += process->copied.to_host;
    }
    leave();
    return sum;
}

uint64_t fakecuda_bytes_in_use(int gpu)
{
    check_gpu(gpu);
    enter();
    ledger_sweep();
    uint64_t used = machine->used[gpu];
    leave();
    return used;
}

unsigned fakecuda_contexts(int gpu)
{
    check_gpu(gpu);
    enter();
    unsigned count = machine_contexts(gpu, true);
    leave();
    return count;
}

int fakecuda_describe(int gpu, struct fakecuda_gpu *out)
{
    check_gpu(gpu);
    pthread_mutex_lock(&driver_lock);
    bool has_machine = machine_join();
    pthread_mutex_unlock(&driver_lock);
    if (!has_machine)
        return 0;
    enter();
    ledger_sweep();
    *out = (struct fakecuda_gpu){
        .name = gpu_names[gpu],
        .uuid = gpu_uuids[gpu],
        .size = setting(FAKECUDA_MEMORY_0 + gpu),
        .reserved = setting(FAKECUDA_NVML_RESERVED),
        .is_missing = setting(FAKECUDA_MISSING) >> gpu & 1,
        .is_failing = setting(FAKECUDA_FAILING) >> gpu & 1,
    };
    out->used = smaller(out->size, machine->used[gpu]);
    leave();
    return 1;
}

void fakecuda_late_fill(uint64_t address, unsigned char value, size_t size)
{
    enter();
    const struct range *range = ranges_find(&mappings, address);
    if (!range || size > range->base + range->size - address || !range_allows(range, true))
        fatal("a late fill must lie in one writable mapping");
    if (machine->late_fill_count == MAX_LATE_FILLS)
        fatal("more than %d late fills are waiting", MAX_LATE_FILLS);
    machine->late_fills[machine->late_fill_count] = (struct late_fill){
        .entry = block_index(range->block),
        .value = value,
        .offset = address - range->base,
        .size = size,
    };
    machine->late_fill_count++;
    leave();
}

static void land(struct late_fill fill)
{
    const struct entry *entry = &machine->entries[fill.entry];
    struct content content;
    int fd = ledger_open_file(entry, O_RDWR);
    if (fd < 0 || !content_map(&content, fd, entry->size))
        fatal("cannot map the memory of a late fill");
    close(fd);
    machine_unlock();
    content_fill(&content, fill.offset, fill.value, fill.size);
    content_unmap(&content);
    machine_lock();
}

void fakecuda_land_late_fills(void)
{
    enter();
    for (unsigned i = 0; i < machine->late_fill_count; i++)
        land(machine->late_fills[i]);
    machine->late_fill_count = 0;
    leave();
}
