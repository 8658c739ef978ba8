/*
 * For tests of bundles that take turns. A *model* is a spillable sample whose bytes are the first letter of its name.
 */
#pragma once

#include <pthread.h>

#include "tests/support/bundles.h"

#define MODEL_SIZE (4 * MIB)

/* Configs. With the last, a busy model gives way at once. */
#define ROOM_FOR_ONE "[device gpus]\nmax_size = 4M\n"
#define ROOM_FOR_TWO "[device gpus]\nmax_size = 8M\n"
#define QUICK_TURNS "[daemon]\nswitch_after = 20ms\n"

/* One that can be restarted without loss. */
struct daemon *daemon_with(const char *config);

/* Both give a handle that is asleep. The first evicts sleeping models if it needs their room. */
gpupool_bundle *model_new(gpupool *pool, const char *name, size_t size);
gpupool_bundle *model_open(gpupool *pool, const char *name);

void assert_model(gpupool_bundle *model); /* it is awake, and has its bytes */
void model_use(gpupool_bundle *model);    /* the same, between a wake that does not wait and a sleep */

/* The first letters of the current bundles that are on their device, in the order of their names. */
struct letters {
    char chars[16];
};
struct letters models_loaded(gpupool *pool);
#define assert_loaded(pool, letters) assert_string_equal(models_loaded(pool).chars, letters)

gpupool_holder_state holder_state(gpupool *pool, const char *name, pid_t pid);

/* A thread that wakes one or two models without a timeout. It leaves them awake, and ends. */
struct waker {
    pthread_t thread;
    gpupool_bundle *models[2];
    atomic_bool is_done;
    gpupool_status status;
};
void waker_start(struct waker *waker, gpupool_bundle *model, gpupool_bundle *second_or_null);
gpupool_status waker_finish(struct waker *waker);

/* A process with a model open and asleep, which obeys these. */
enum server_order {
    SERVER_WAKE,
    SERVER_SLEEP,
};
struct child *server_start(const char *name);
void server_send(struct child *server, enum server_order order);
void server_do(struct child *server, enum server_order order); /* and waits until it has */
