/* compat-record FOLDER: runs each script against today's daemon, and writes NAME.bin and schema.txt. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "proto/notes.h"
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

/* As with the library, a request's id must not look like one of the daemon's. */
static struct raw plain_session(const char *socket_path)
{
    struct raw raw = raw_session(socket_path);

    raw.last_id = raw.session * UINT64_C(0x100000001b3);
    return raw;
}

static void leave_note(struct raw *raw, struct note_page *page, Wire__Request request)
{
    struct note *note = &page->notes[page->n_written];

    request.id = ++raw->last_id;
    note->size = (uint8_t)wire__request__pack(&request, note->bytes);
    page->n_written++;
}

/* A share through the socket comes first, as that makes the daemon look at the page. */
static void assert_opens(struct raw *raw, Wire__Share *other, uint64_t share, gpupool_status expected)
{
    gpupool_ticket ticket = ticket_make(raw->session, share);
    Wire__Open open = WIRE__OPEN__INIT;

    open.ticket = (ProtobufCBinaryData){sizeof(ticket.bytes), ticket.bytes};
    MUST(raw_send(raw, RAW_REQUEST(SHARE, .share = other), NULL, 0));
    Wire__Reply *reply = raw_call(raw, RAW_REQUEST(OPEN, .open = &open));
    if (reply->status != expected)
        die("a note was not heeded: opening its ticket gave status %u. %s", reply->status, reply->error);
    raw_free(reply);
}

/* The library leaves notes only when the timing is right, so this does it by hand. */
static void leave_notes(const char *socket_path)
{
    struct raw raw = plain_session(socket_path);
    Wire__Share share = WIRE__SHARE__INIT;
    Wire__Release release = WIRE__RELEASE__INIT;

    share.lease = raw_lease(&raw, -1, 2 * MIB).hold;
    share.size = KIB;
    raw_free(raw_call(&raw, RAW_REQUEST(NOTES, .notes = RAW_EMPTY)));
    struct note_page *page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE, MAP_SHARED, raw.fds[0], 0);
    MUST(page != MAP_FAILED);
    leave_note(&raw, page, RAW_REQUEST(SHARE, .share = &share));
    uint64_t noted = raw.last_id;
    assert_opens(&raw, &share, noted, GPUPOOL_OK);

    uint64_t holds[] = {noted, raw.last_id};
    release.ids = holds;
    release.n_ids = ARRAY_SIZE(holds);
    leave_note(&raw, page, RAW_REQUEST(RELEASE, .release = &release));
    assert_opens(&raw, &share, noted, GPUPOOL_E_NOT_FOUND);
    raw_release(&raw, share.lease);
    munmap(page, sizeof(*page));
    raw_close(&raw);
}

/* The requests that only gpupoolctl makes, about a client that holds a lease and answers no recall. */
static void administer(const char *socket_path)
{
    struct raw holder = plain_session(socket_path), admin = plain_session(socket_path);
    Wire__Reclaim reclaim = WIRE__RECLAIM__INIT;
    uint64_t lease = raw_lease(&holder, -1, 2 * MIB).hold;

    reclaim.all_devices = true;
    raw_free(raw_call(&admin, RAW_REQUEST(STATS, .stats = RAW_EMPTY)));
    raw_free(raw_call(&admin, RAW_REQUEST(CLIENTS, .clients = RAW_EMPTY)));
    raw_free(raw_call(&admin, RAW_REQUEST(RECLAIM, .reclaim = &reclaim)));
    raw_release(&holder, lease);
    raw_close(&admin);
    raw_close(&holder);
}

/* Their numbers follow those of the scripts. */
static const struct {
    const char *name;
    void (*speak)(const char *socket_path);
} by_hand[] = {{"administration", administer}, {"notes", leave_notes}};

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
        by_hand[script - SCRIPTS].speak(relay.chars);
    if (stage.failed)
        die("%s: %s", scripts[script].name, stage.why);
    Recording__Recording *recording = recorder_finish();
    daemon_finish(recorded_daemon);

    recording->script = script;
    snprintf(path, sizeof(path), "%s/%s.bin", folder,
             script < SCRIPTS ? scripts[script].name : by_hand[script - SCRIPTS].name);
    recording_save(recording, path);
    recording_free(recording);
}

int main(int argc, char **argv)
{
    char path[PATH_SIZE], *schema = schema_text();

    if (argc != 2)
        die("usage: compat-record FOLDER");
    for (unsigned script = 0; script < SCRIPTS + ARRAY_SIZE(by_hand); script++)
        record(argv[1], script);
    snprintf(path, sizeof(path), "%s/schema.txt", argv[1]);
    file_write(path, schema);
    free(schema);
    return 0;
}
