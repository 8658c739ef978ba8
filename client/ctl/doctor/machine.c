#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/ctl/doctor/checks.h"

enum {
    AMPLE_DAEMON_FILES = 8192,
    AMPLE_CLIENT_FILES = 256,
    NVIDIA_SMI_WAIT_MS = 20000,
    COMPUTE_MODE_PROHIBITED = 2,
};

static bool is_nearly_full(uint64_t used, uint64_t limit)
{
    return used >= limit - limit / 10;
}

void check_descriptors(struct report *report, const Wire__Stats *stats)
{
    struct check check = {report, "descriptors"};
    enum verdict verdict = VERDICT_OK;
    const char *remedy = NULL;
    struct rlimit own = {0};

    getrlimit(RLIMIT_NOFILE, &own);
    if (is_nearly_full(stats->files_open, stats->file_limit) || stats->file_limit < AMPLE_DAEMON_FILES) {
        verdict = is_nearly_full(stats->files_open, stats->file_limit) ? VERDICT_FAILED : VERDICT_WARNING;
        remedy = "a client takes 3 and a node 1: raise LimitNOFILE= with `systemctl edit gpupoold`, or the hard "
                 "`ulimit -n` of a daemon started by hand";
    } else if (own.rlim_cur < AMPLE_CLIENT_FILES) {
        verdict = VERDICT_WARNING;
        remedy = "raise the limit of clients with `ulimit -n 1024`";
    }
    report_add(check, verdict, remedy, "the daemon uses %" PRIu64 " of %" PRIu64 "; this process may use %ju",
               stats->files_open, stats->file_limit, (uintmax_t)own.rlim_cur);
}

void check_restart_store(struct report *report, const Wire__Stats *stats)
{
    struct check check = {report, "restart"};
    bool full = is_nearly_full(stats->store_used, stats->store_capacity);

    if (stats->store_capacity == 0)
        report_add(check, VERDICT_WARNING,
                   "run the daemon as the systemd service gpupoold, or start the store that its --store names",
                   "bundles and channels will not survive a restart, as the daemon has no descriptor store");
    else
        report_add(check, full ? VERDICT_WARNING : VERDICT_OK,
                   full ? "remove bundles or channels, or under systemd raise FileDescriptorStoreMax= with `systemctl "
                          "edit gpupoold`"
                        : NULL,
                   "the store keeps %u descriptors for a restart, and has room for %u", stats->store_used,
                   stats->store_capacity);
}

void check_compute_mode(struct report *report, const Wire__DeviceStats *gpu)
{
    struct check check = {report, "compute mode", gpu->device->name};
    char remedy[128];

    snprintf(remedy, sizeof(remedy), "run `sudo nvidia-smi -i %s -c DEFAULT` and restart the daemon", gpu->pci_bus_id);
    if (gpu->compute_mode == 0)
        report_ok(check, "default");
    else if (gpu->compute_mode == COMPUTE_MODE_PROHIBITED)
        report_add(check, VERDICT_FAILED, remedy, "prohibited: no process may use the GPU");
    else
        report_add(check, VERDICT_FAILED, remedy, "exclusive: the daemon and a client cannot both use the GPU");
}

/* CUDA cannot tell the persistence mode. Leaves `answer` empty if nvidia-smi cannot either. */
static void ask_nvidia_smi(char *pci_bus_id, char *answer, size_t size)
{
    char *argv[] = {"nvidia-smi", "-i", pci_bus_id, "--query-gpu=persistence_mode", "--format=csv,noheader", NULL};
    posix_spawn_file_actions_t actions;
    ssize_t length = 0;
    int ends[2];
    pid_t pid;

    *answer = '\0';
    if (pipe2(ends, O_CLOEXEC) != 0)
        return;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    bool started = posix_spawnp(&pid, argv[0], &actions, NULL, argv, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (started) {
        if (poll(&(struct pollfd){.fd = ends[0], .events = POLLIN}, 1, NVIDIA_SMI_WAIT_MS) == 1)
            length = read(ends[0], answer, size - 1);
        kill(pid, SIGKILL);
        waitpid(pid, NULL, 0);
    }
    close(ends[0]);
    answer[length > 0 ? length : 0] = '\0';
    answer[strcspn(answer, "\n")] = '\0';
}

void check_persistence_mode(struct report *report, const Wire__DeviceStats *gpu)
{
    struct check check = {report, "persistence mode", gpu->device->name};
    char answer[256];

    ask_nvidia_smi(gpu->pci_bus_id, answer, sizeof(answer));
    if (strcmp(answer, "Enabled") == 0)
        report_ok(check, "on");
    else if (strcmp(answer, "Disabled") == 0)
        report_add(check, VERDICT_WARNING, "run `sudo nvidia-smi -pm 1`, and nvidia-persistenced to keep it so",
                   "off, so the driver may drop bundles and channels while the daemon restarts");
    else
        report_add(check, VERDICT_WARNING, "check it on the host with `nvidia-smi -q`; it should be enabled",
                   "unknown, as nvidia-smi %s%s", *answer ? "says " : "is missing or did not answer", answer);
}
