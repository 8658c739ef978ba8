/* driver-questions [NUMBER...]. Only peers start CUDA, so that a hang or a fault costs one answer at most. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/contract/questions/questions.h"

enum {
    QUESTION_TIMEOUT_S = 40
};

static const struct question {
    const char *text;
    void (*ask)(void);
} questions[] = {
    {"Do an IPC handle, a VMM descriptor and an IPC event open under another user?", ask_other_users},
    {"What does a VMM descriptor alone keep alive, and how often can it be imported?", ask_descriptor_lifetime},
    {"When is a killed process's last GPU write, against its socket's end and its pidfd?", ask_last_write},
    {"What becomes of an IPC block whose exporter frees it or dies?", ask_ipc_lifetime},
    {"Does the runtime open the driver's handle? Are opens counted? Do handles repeat? "
     "Can imported memory be exported again?",
     ask_ipc_identity},
    {"Which errors do wrong calls give? Can one context use what another has opened?", ask_error_codes},
    {"Can a process without a context create and export, and what does it cost?", ask_without_context},
    {"What does a write to a read-only mapping do? Is new memory zero?", ask_read_only},
    {"What becomes of a dead recorder's event? Does a CPU store end a stream's wait?", ask_dead_recorder},
    {"Which calls wait behind a long kernel, or spoil another thread's capture?", ask_blocking},
    {"What do the calls cost, by size?", ask_costs},
    {"Does a process get over a sticky error, or a failed cuInit?", ask_failures},
    {"In what steps do a pool and the memory of graphs grow? What does a reset leave of them?", ask_pool_growth},
    {"Does asking what pools and graphs have reserved spoil a capture?", ask_figures_during_capture},
    {"How much memory do allocations and arrays really take?", ask_real_sizes},
};

void answer_text(const char *subject, const char *format, ...)
{
    va_list arguments;

    printf("  %-62s ", subject);
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
}

bool answer(const char *subject, CUresult result)
{
    const char *name = NULL;

    if (result == CUDA_SUCCESS)
        answer_text(subject, "works");
    else if (result == WRONG_BYTES)
        answer_text(subject, "other bytes");
    else if (result == NO_ANSWER)
        answer_text(subject, "hangs");
    else if (result == PEER_DIED)
        answer_text(subject, "the process ended");
    else
        answer_text(subject, "%d %s", (int)result, CU(cuGetErrorName)(result, &name) == CUDA_SUCCESS ? name : "");
    return result == CUDA_SUCCESS;
}

static CUresult read_attribute(struct item *item)
{
    int value = 0;

    TRY(CU(cuDeviceGetAttribute)(&value, (CUdevice_attribute)item->figure, 0));
    item->figure = (uint64_t)value;
    return CUDA_SUCCESS;
}

int device_attribute(CUdevice_attribute attribute)
{
    struct peer peer = peer_start_bare(NULL);

    peer.item.figure = attribute;
    CU_MUST(peer_do(&peer, read_attribute));
    child_kill(peer.child);
    return (int)peer.item.figure;
}

static int run_apart(void (*fn)(void))
{
    int status = 0;
    pid_t pid = fork();

    MUST(pid >= 0);
    if (pid == 0) {
        alarm(QUESTION_TIMEOUT_S);
        fn();
        _exit(0);
    }
    MUST(waitpid(pid, &status, 0) == pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void describe_gpu(void)
{
    char name[128] = "";
    int version = 0;

    if (device_count() == 0)
        skip_because("SKIPPED: there is no GPU");
    CU_MUST(CU(cuDeviceGetName)(name, sizeof(name), 0));
    CU_MUST(CU(cuDriverGetVersion)(&version));
    printf("%s, CUDA %d.%d\n", name, version / 1000, version % 1000 / 10);
    if (device_is_fake())
        puts("This is a rehearsal on the fake driver. The answers say nothing about hardware.");
}

static bool is_chosen(size_t number, char **numbers)
{
    bool chosen = !*numbers;

    for (; *numbers; numbers++)
        chosen |= strtoul(*numbers, NULL, 10) == number;
    return chosen;
}

int main(int argc, char **argv)
{
    MUST(setvbuf(stdout, NULL, _IOLBF, 0) == 0);
    roles_dispatch(argc, argv);

    struct path machine = scratch_path("fakecuda");
    MUST(mkdir(machine.chars, 0777) == 0 && chmod(machine.chars, 0777) == 0);
    MUST(setenv("FAKECUDA_DIR", machine.chars, 1) == 0);
    int status = run_apart(describe_gpu);
    if (status != 0)
        return status;
    for (size_t i = 0; i < ARRAY_SIZE(questions); i++) {
        if (!is_chosen(i + 1, argv + 1))
            continue;
        printf("\nQ%zu %s\n", i + 1, questions[i].text);
        int ended = run_apart(questions[i].ask);
        if (ended != 0 && ended != EXIT_SKIPPED) {
            printf("  UNANSWERED: the experiment ended with status %d\n", ended);
            status = 1;
        }
    }
    return status;
}
