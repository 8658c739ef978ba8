/* compat-record FOLDER: runs each script against today's daemon, and writes NAME.bin and schema.txt. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/compat/recorder.h"
#include "tests/compat/schema.h"
#include "tests/compat/scripts.h"
#include "tests/compat/setting.h"
#include "tests/compat/store.h"
#include "tests/support/raw.h"

static struct daemon *recorded_daemon;

static Recording__Recording *kill_and_capture(void)
{
    Recording__Recording *recording = message_new(&recording__recording__descriptor);
    struct manager *manager = recorded_daemon->manager;

    daemon_kill(recorded_daemon);
    for (unsigned i = 0; i < manager_stored(manager); i++) {
        Recording__File *file = APPEND(recording, stored, recording__file);
        MUST(file->name = strdup(manager_stored_name(manager, i)));
        file_capture(file, manager_stored_fd(manager, file->name));
    }
    store_split_slots(store_ledger(recording));
    daemon_launch(recorded_daemon);
    return recording;
}

static unsigned connected_clients(void)
{
    struct client_stats clients[2];
    unsigned connected = 0;

    for (size_t i = min_u64(daemon_clients(recorded_daemon, clients, ARRAY_SIZE(clients)), ARRAY_SIZE(clients));
         i-- > 0;)
        connected += clients[i].state == WIRE__CLIENT__STATE__CONNECTED;
    return connected;
}

static void restart_daemon(void)
{
    recorder_cut(kill_and_capture);
    WAIT_UNTIL(connected_clients() == 2);
}

/* The requests that only gpupoolctl makes, about a client that holds a lease and answers no recall. */
static void administer(const char *socket_path)
{
    struct raw holder = raw_session(socket_path), admin = raw_session(socket_path);
    Wire__Reclaim reclaim = WIRE__RECLAIM__INIT;

    /* As with the library, a request's id must not look like one of the daemon's. */
    holder.last_id = ~holder.session;
    admin.last_id = ~admin.session + GIB;
    uint64_t lease = raw_lease(&holder, -1, 2 * MIB).hold;
    reclaim.all_devices = true;
    raw_free(raw_call(&admin, RAW_REQUEST(STATS, .stats = RAW_EMPTY)));
    raw_free(raw_call(&admin, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY)));
    raw_free(raw_call(&admin, RAW_REQUEST(RECLAIM, .reclaim = &reclaim)));
    raw_release(&holder, lease);
    raw_close(&admin);
    raw_close(&holder);
}

static void record(const char *folder, unsigned script)
{
    struct path relay = scratch_path("relay.sock");
    struct stage stage = {.socket_path = relay.chars, .restart_daemon = restart_daemon};
    char path[PATH_SIZE];

    recorded_daemon = daemon_start(&RECORDED_SETTING);
    recorder_start(relay.chars, recorded_daemon->socket.chars);
    if (script < SCRIPTS)
        script_run(scripts[script].run, &stage);
    else
        administer(relay.chars);
    if (stage.failed)
        die("%s: %s", scripts[script].name, stage.why);
    Recording__Recording *recording = recorder_finish();
    daemon_finish(recorded_daemon);

    recording->script = script;
    snprintf(path, sizeof(path), "%s/%s.bin", folder, script < SCRIPTS ? scripts[script].name : "administration");
    recording_save(recording, path);
    recording_free(recording);
}

int main(int argc, char **argv)
{
    char path[PATH_SIZE], *schema = schema_text();

    if (argc != 2)
        die("usage: compat-record FOLDER");
    for (unsigned script = 0; script <= SCRIPTS; script++)
        record(argv[1], script);
    snprintf(path, sizeof(path), "%s/schema.txt", argv[1]);
    file_write(path, schema);
    free(schema);
    return 0;
}
