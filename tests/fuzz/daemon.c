/* Starts the daemon's server in this process on a recording's store, and plays the recording's clients to it. */
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/log.h"
#include "daemon/server/server.h"
#include "tests/compat/compare.h"
#include "tests/compat/player.h"
#include "tests/compat/setting.h"
#include "tests/compat/store.h"
#include "tests/fuzz/fuzz.h"
#include "tests/support/raw.h"

enum {
    MAX_STORED = 64,
    TURNS = 3, /* of the event loop after each step: to accept or read, to start a task, and to act on its end */
};

static struct config *config;
static struct path socket_path;
static int listener, notifications;

/* Takes the place of the log. */
void log_line(int priority, const char *format, ...)
{
    char text[2048];
    va_list arguments;

    (void)priority;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
}

/* Takes the place of systemd. The kernel drops the descriptors. */
static void *discard_notifications(void *arg)
{
    char byte;

    while (recv(notifications, &byte, sizeof(byte), 0) >= 0 || errno == EINTR)
        continue;
    return arg;
}

static void listen_for_notifications(void)
{
    struct path path = scratch_path("notify");
    struct sockaddr_un address;
    struct error err;
    pthread_t thread;

    notifications = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    MUST(socket_address(path.chars, &address, &err) == 0);
    MUST(bind(notifications, (struct sockaddr *)&address, sizeof(address)) == 0);
    MUST(pthread_create(&thread, NULL, discard_notifications, NULL) == 0 && pthread_detach(thread) == 0);
    MUST(setenv("FDSTORE", "24", 1) == 0 && setenv("NOTIFY_SOCKET", path.chars, 1) == 0);
}

static void ignore_libevent(int severity, const char *message)
{
    (void)severity, (void)message;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    struct daemon_options setting = RECORDED_SETTING;
    struct path file = scratch_path("gpupool.conf");
    struct config_flags flags = {
        .file = file.chars, .max_size = setting.max_size, .idle_timeout = setting.idle_timeout};
    struct error err;

    (void)argc, (void)argv;
    socket_path = scratch_path("gpupool.sock");
    listener = listen_at(socket_path.chars);
    file_write(file.chars, setting.config);
    if (config_load(&flags, &config, &err) != 0)
        die("%s", err.text);
    listen_for_notifications();
    signal(SIGPIPE, SIG_IGN);
    event_set_log_callback(ignore_libevent);
    return 0;
}

/* NULL if the store is refused. */
static struct server *start_server(struct event_base *loop, const Recording__Recording *recording)
{
    int fds[MAX_STORED];
    char *names[MAX_STORED];
    struct passed_fds passed = {fds, names, (int)min_u64(recording->n_stored, MAX_STORED)};
    struct server *server = NULL;
    struct ledger *ledger = NULL;
    struct error err;

    for (int i = 0; i < passed.n; i++) {
        fds[i] = file_revive(recording->stored[i], NULL);
        names[i] = recording->stored[i]->name;
    }
    if (ledger_open(&passed, &ledger, &err) == 0 && server_new(loop, config, ledger, &server, &err) == 0)
        MUST(server_listen(server, listener, &err) == 0);
    for (int i = 0; i < passed.n; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    return server;
}

static void let_it_work(struct server *server)
{
    struct error err;

    for (int turn = 0; turn < TURNS; turn++) {
        event_base_loop(server->core->loop, EVLOOP_NONBLOCK);
        core_drain(server->core);
        MUST(outbox_flush(ledger_outbox(server->core->ledger), &err) == 0);
    }
}

static void learn_from_reply(struct player *player, const Recording__Message *message)
{
    unsigned n_fds = 0;
    Wire__Reply *recorded = body_unpack(message), *actual = NULL;

    while (recorded && (actual = player_reply(player, message, &n_fds)) && actual->id != recorded->id)
        raw_free(actual);
    if (actual) {
        first_difference(&player->ids, &recorded->base, &actual->base);
        player_learn_from_files(player, message, actual->id);
    }
    raw_free(actual);
    raw_free(recorded);
}

static void play(struct server *server, const Recording__Recording *recording)
{
    struct player player;

    player_init(&player, socket_path.chars);
    for (size_t i = 0; i < recording->n_messages; i++) {
        if (recording->messages[i]->kind == RECORDING__MESSAGE__KIND__REPLY)
            learn_from_reply(&player, recording->messages[i]);
        else if (player_act(&player, recording->messages[i]))
            let_it_work(server);
    }
    player_clear(&player);
    let_it_work(server);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    Recording__Recording *recording = recording__recording__unpack(NULL, size, data);

    if (!recording)
        return 0;
    unsigned files = process_files(getpid(), "");
    struct event_base *loop = event_base_new();
    store_adopt(recording);
    struct server *server = start_server(loop, recording);
    if (server)
        play(server, recording);
    server_free(server);
    event_base_free(loop);
    recording_free(recording);
    WAIT_UNTIL(process_files(getpid(), "") == files); /* the closer has threads of its own */
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    return recording_mutate(AIM, data, size, max_size, seed);
}
