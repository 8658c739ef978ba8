/*
 * Other processes. CUDA cannot be used after a fork, so a child is this same program, started again in a *role*:
 *
 *     ROLE(reader)                                struct child *child = child_start("reader", NULL);
 *     {                                           SEND(child, ticket);
 *         gpupool_ticket ticket;                  child_await(child);
 *         RECEIVE(parent, ticket);                child_finish(child);
 *         child_signal(parent);
 *     }
 *
 * A child inherits the environment, and so the socket of the daemon that was started last. Start children from the main
 * thread: they die with the thread that started them.
 */
#pragma once

#include "common/list.h"
#include "tests/support/process.h"

/* The other end: a child or, within a role, the parent. */
struct child {
    pid_t pid;
    int socket;
    const char *role;
    struct list link;
};

struct role {
    const char *name;
    void (*play)(struct child *parent);
    struct role *next;
};

/* Defines a function, which has the parameter `parent`. When it returns, the child exits with status 0. */
#define ROLE(name)                                                                                                     \
    static void role_##name(struct child *parent);                                                                     \
    __attribute__((constructor)) static void register_role_##name(void)                                                \
    {                                                                                                                  \
        static struct role role = {#name, role_##name, NULL};                                                          \
        role_register(&role);                                                                                          \
    }                                                                                                                  \
    static void role_##name(struct child *parent __attribute__((unused)))
void role_register(struct role *role);

/* A program with a main() of its own calls this first. In a child it plays the role, and does not return. */
void roles_dispatch(int argc, char **argv);

struct child *child_start(const char *role, const struct process_options *options);

/* Messages keep their bounds. Receiving fails on another size, if the other end has gone, or after PATIENCE_MS. */
void child_send(struct child *to, const void *message, size_t size);
void child_receive(struct child *from, void *message, size_t size);
#define SEND(to, variable) child_send(to, &(variable), sizeof(variable))
#define RECEIVE(from, variable) child_receive(from, &(variable), sizeof(variable))

void child_signal(struct child *to); /* "I have got this far" */
void child_await(struct child *from);
bool child_has_spoken(struct child *from); /* a receive would not wait */
_Noreturn void child_linger(void);         /* in a role: does nothing more until it is killed */

/* These three reap the child and free it. */
int child_wait(struct child *child);    /* its status, as process_wait() gives it */
void child_finish(struct child *child); /* fails unless that is 0 */
void child_kill(struct child *child);   /* SIGKILL; fails if it had already ended badly */

void children_kill(void); /* all that are left */
