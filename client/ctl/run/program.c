#include "client/ctl/run/program.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base.h"

/* A program that catches Ctrl-Z may tidy up for this long, and then stop itself with SIGSTOP. */
#define STOP_PATIENCE_NS (5 * NS_PER_S)

static const struct timespec no_wait = {0};

/* What the runner was started with, and changes for itself. */
struct inheritance {
    sigset_t mask;
    struct sigaction on_child;
};

struct program {
    pid_t pid;
    bool has_ended;
    int status;
    int stop_signal;    /* 0 while it runs */
    uint64_t stop_ends; /* until then, any stop is the answer to a signal of job control */
    bool had_terminal;  /* in a group of its own, when it stopped with the runner */
};

static sigset_t set_of(int number)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, number);
    return set;
}

static bool is_stop_request(int number)
{
    return number == SIGTSTP || number == SIGTTIN || number == SIGTTOU;
}

/* The gate opens when the runner closes its end. */
static _Noreturn void become_program(char **argv, const struct inheritance *inherited, pid_t runner, const int gate[2],
                                     int *exec_errno)
{
    char byte;

    /* The signal comes when the thread that forked ends, and not at all if it has ended already. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != runner)
        _exit(EXIT_FAILURE);
    close(gate[1]);
    while (read(gate[0], &byte, 1) < 0 && errno == EINTR)
        continue;
    sigaction(SIGCHLD, &inherited->on_child, NULL);
    pthread_sigmask(SIG_SETMASK, &inherited->mask, NULL);
    execvp(argv[0], argv);
    *exec_errno = errno;
    _exit(EXIT_FAILURE);
}

/*
 * A Ctrl-C just before the fork has reached only the runner. The child still has every signal blocked, so if it has got
 * the same one, the two become one.
 */
static void pass_on_early_signals(pid_t child)
{
    sigset_t early;

    sigfillset(&early);
    sigdelset(&early, SIGCHLD);
    for (int number; (number = sigtimedwait(&early, NULL, &no_wait)) > 0;)
        kill(child, number);
}

/* The other end of a pipe must see it when the program closes its own. The runner's own descriptors close on exec. */
static void close_inherited_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");

    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (*entry->d_name != '.' && fd != STDERR_FILENO && fcntl(fd, F_GETFD) == 0)
            close(fd);
    }
    if (folder)
        closedir(folder);
}

static int start(char **argv, int *exec_errno, pid_t *out, struct error *err)
{
    struct inheritance inherited;
    pid_t runner = getpid();
    sigset_t all;
    int gate[2];

    if (pipe2(gate, O_CLOEXEC) != 0)
        return error_errno(err, "cannot make a pipe");
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &inherited.mask);
    /* While SIGCHLD is ignored, a child's status is thrown away. */
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &inherited.on_child);

    *out = fork();
    if (*out == 0)
        become_program(argv, &inherited, runner, gate, exec_errno);
    int rc = *out < 0 ? error_errno(err, "cannot start a process for %s", argv[0]) : 0;
    close(gate[0]);
    if (rc == 0) {
        close_inherited_descriptors();
        pass_on_early_signals(*out);
    }
    close(gate[1]);
    return rc;
}

/* The terminal signals its whole foreground group, but it tells only the session's leader that it has hung up. */
static bool is_from_terminal_to_group(const siginfo_t *info)
{
    int number = info->si_signo;

    if (info->si_code != SI_KERNEL)
        return false;
    if (number == SIGHUP || number == SIGCONT)
        return getsid(0) != getpid();
    return number == SIGINT || number == SIGQUIT || number == SIGWINCH || is_stop_request(number);
}

static void pass_on(pid_t program, const siginfo_t *info)
{
    bool is_from_process = info->si_code == SI_USER || info->si_code == SI_QUEUE || info->si_code == SI_TKILL;
    pid_t group = getpgid(program);

    /* What the program sends to its parent or to its whole group must not come back to it. */
    if (is_from_process ? info->si_pid == program || info->si_pid == getpid() : info->si_signo == SIGCHLD)
        return;
    /* A program that has made a group of its own, as timeout does, hears nothing from the terminal. */
    pid_t receiver = group == program ? -group : program;
    if (is_from_terminal_to_group(info)) {
        if (group != getpgrp())
            kill(receiver, info->si_signo);
    } else if (info->si_code == SI_QUEUE) {
        sigqueue(program, info->si_signo, info->si_value);
    } else {
        kill(info->si_signo == SIGCONT ? receiver : program, info->si_signo);
    }
}

/* This reaps every child, as the first process of a container has to. */
static void look_at(struct program *program)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
        if (pid != program->pid)
            continue;
        program->stop_signal = WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
        program->has_ended = WIFEXITED(status) || WIFSIGNALED(status);
        program->status = status;
    }
}

static int open_terminal(void)
{
    return open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

/* An interactive shell moves to a group of its own, and makes that the foreground. */
static bool has_taken_terminal(const struct program *program)
{
    int terminal = open_terminal();

    if (terminal < 0)
        return false;
    pid_t group = tcgetpgrp(terminal);
    close(terminal);
    return group == program->pid;
}

/* `fg` gives the terminal to the runner's group, where such a program cannot read it. */
static void return_terminal(struct program *program)
{
    int terminal = program->had_terminal ? open_terminal() : -1;

    if (terminal < 0)
        return;
    if (tcgetpgrp(terminal) == getpgrp() && tcsetpgrp(terminal, program->pid) == 0)
        program->had_terminal = false;
    close(terminal);
}

/*
 * A SIGSTOP to the program alone will be followed by a SIGCONT to it alone, which would leave us stopped. But if it has
 * taken the terminal, as a shell has that runs `suspend`, no key would reach anyone who could go on.
 */
static bool is_stopped_by_job_control(const struct program *program)
{
    return is_stop_request(program->stop_signal) ||
           (program->stop_signal != 0 && (now_ns() < program->stop_ends || has_taken_terminal(program)));
}

/*
 * The shell sees only the runner, so that has to stop too. The signal is made pending before the last look at the
 * program: a SIGCONT to both then either shows in that look, or cancels the signal.
 */
static void stop_with(struct program *program)
{
    int number = is_stop_request(program->stop_signal) ? program->stop_signal : SIGTSTP;
    sigset_t stop = set_of(number), pending;

    sigpending(&pending);
    if (sigismember(&pending, SIGCONT))
        return;
    program->had_terminal |= has_taken_terminal(program);
    signal(number, SIG_DFL);
    raise(number);
    look_at(program);
    if (program->stop_signal == 0) {
        sigtimedwait(&stop, NULL, &no_wait);
        return;
    }
    pthread_sigmask(SIG_UNBLOCK, &stop, NULL);
    pthread_sigmask(SIG_BLOCK, &stop, NULL);
}

static bool is_end_request(int number)
{
    return number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM;
}

static int supervise(pid_t pid, void (*on_end_request)(void *arg), void *arg)
{
    struct program program = {.pid = pid};
    siginfo_t info;
    sigset_t all;

    sigfillset(&all);
    while (!program.has_ended) {
        if (sigwaitinfo(&all, &info) < 0)
            continue;
        if (info.si_signo == SIGCONT)
            return_terminal(&program);
        pass_on(pid, &info);
        if (is_end_request(info.si_signo))
            on_end_request(arg);
        if (is_stop_request(info.si_signo)) {
            program.stop_ends = now_ns() + STOP_PATIENCE_NS;
        } else if (info.si_signo == SIGCONT) {
            /* A program that wakes only to die, as after `kill %1`, is never reported as continued. */
            program.stop_signal = 0;
            program.stop_ends = 0;
        }
        look_at(&program);
        if (is_stopped_by_job_control(&program))
            stop_with(&program);
    }
    return program.status;
}

int program_run(char **argv, void (*on_end_request)(void *arg), void *arg, struct program_end *out, struct error *err)
{
    /* Not a pipe: the runner could not wait on one for a child that is stopped before its exec. */
    int *exec_errno = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t pid;

    if (exec_errno == MAP_FAILED)
        return error_errno(err, "cannot map a page");
    int rc = start(argv, exec_errno, &pid, err);
    if (rc == 0) {
        out->status = supervise(pid, on_end_request, arg);
        out->exec_errno = *exec_errno;
    }
    munmap(exec_errno, sizeof(int));
    return rc;
}

static _Noreturn void exit_as_if_killed(int number)
{
    _exit(128 + number);
}

void die_by_signal(int number)
{
    sigset_t set = set_of(number);

    /* A limit of 0 on its size would not stop a core dump that goes to a pipe. */
    prctl(PR_SET_DUMPABLE, 0);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    raise(number);
    exit_as_if_killed(number);
}

void allow_ending_signals(void)
{
    for (int number = 1; getpid() == 1 && number < NSIG; number++)
        if (is_end_request(number) && signal(number, exit_as_if_killed) == SIG_IGN)
            signal(number, SIG_IGN);
}
