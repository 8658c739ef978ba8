/* Today's daemon and library, against what an earlier version said and left behind. */
#include "tests/compat/compare.h"
#include "tests/compat/player.h"
#include "tests/compat/schema.h"
#include "tests/compat/scripts.h"
#include "tests/compat/setting.h"
#include "tests/compat/store.h"
#include "tests/support/harness.h"
#include "tests/support/raw.h"

enum {
    MAX_EARLY = 16
};

static struct player player;

/* Replies that have come before their turn. */
static struct early {
    Wire__Reply *reply;
    unsigned n_fds;
} early[MAX_EARLY];

static bool has_come(const Recording__Message *message, uint64_t id, struct early *out)
{
    for (struct early *place = early; place < early + MAX_EARLY; place++) {
        if (!place->reply)
            place->reply = player_reply(&player, message, &place->n_fds);
        if (place->reply && place->reply->id == id) {
            *out = *place;
            place->reply = NULL;
            return true;
        }
    }
    return false;
}

static void expect_reply(const Recording__Message *message, size_t index)
{
    Wire__Reply *recorded = body_unpack(message);
    struct early actual;

    assert_non_null(recorded);
    WAIT_UNTIL(has_come(message, recorded->id, &actual));
    const char *difference = first_difference(&player.ids, &recorded->base, &actual.reply->base);
    if (difference || actual.n_fds < message->n_files)
        die("the reply at message %zu differs in %s. %s", index, difference ? difference : "its descriptors",
            actual.reply->error);
    player_learn_from_files(&player, message, recorded->id);
    raw_free(actual.reply);
    raw_free(recorded);
}

/* A client ignores events that it does not know, so others may come first. */
static bool event_has_come(const Recording__Message *message, const Wire__Event *recorded)
{
    Wire__Event *actual = player_event(&player, message);
    bool matches = actual && !first_difference(&player.ids, &recorded->base, &actual->base);

    wire__event__free_unpacked(actual, NULL);
    return matches;
}

static void expect_event(const Recording__Message *message)
{
    Wire__Event *recorded = body_unpack(message);

    assert_non_null(recorded);
    /* Whether ended shares come by event or by request is a race. */
    if (recorded->body_case != WIRE__EVENT__BODY_UNSHARED)
        WAIT_UNTIL(event_has_come(message, recorded));
    wire__event__free_unpacked(recorded, NULL);
}

/* A request without a reply must have taken effect before another connection goes on. */
static void catch_up(const Recording__Message *message)
{
    static uint64_t id = INT32_MAX; /* which no recorded request has */
    struct raw raw = {.socket = player.connections[message->connection].replies.fd};
    struct early pong;

    assert_true(raw_send(&raw, RAW_REQUEST(PING, .id = ++id, .ping = RAW_EMPTY), NULL, 0));
    WAIT_UNTIL(has_come(message, id, &pong));
    raw_free(pong.reply);
}

static void play(const Recording__Recording *recording, const struct daemon *daemon)
{
    player_init(&player, daemon->socket.chars);
    for (size_t i = 0; i < recording->n_messages; i++) {
        const Recording__Message *message = recording->messages[i];
        if (!player_act(&player, message))
            die("message %zu cannot be played", i);
        if (message->kind == RECORDING__MESSAGE__KIND__REQUEST)
            catch_up(message);
        else if (message->kind == RECORDING__MESSAGE__KIND__REPLY)
            expect_reply(message, i);
        else if (message->kind == RECORDING__MESSAGE__KIND__EVENT)
            expect_event(message);
    }
    player_clear(&player);
}

static struct daemon *start_with_store(Recording__Recording *recording)
{
    struct daemon *daemon = daemon_start(&RECORDED_SETTING);

    if (recording->n_stored == 0)
        return daemon;
    daemon_kill(daemon);
    manager_clear(daemon->manager);
    assert_true(store_adopt(recording));
    for (size_t i = 0; i < recording->n_stored; i++)
        manager_store(daemon->manager, recording->stored[i]->name, file_revive(recording->stored[i], NULL));
    daemon_launch(daemon);
    assert_int_equal(daemon_logged(daemon, "; 0 were of no use"), 1);
    return daemon;
}

static void replay(const char *path)
{
    Recording__Recording *recording = recording_load(path);

    play(recording, start_with_store(recording));
    recording_free(recording);
}

TEST(a_recorded_client_can_lease_and_share)
{
    replay(RECORDED "/pool.bin");
}

TEST(a_recorded_client_can_use_bundles)
{
    replay(RECORDED "/bundles.bin");
}

TEST(a_recorded_client_can_use_channels)
{
    replay(RECORDED "/channels.bin");
}

TEST(a_recorded_client_can_administer)
{
    replay(RECORDED "/administration.bin");
}

TEST(a_recorded_client_can_leave_notes)
{
    replay(RECORDED "/notes.bin");
}

TEST(recorded_clients_resume_from_a_recorded_store)
{
    replay(RECORDED "/restart.bin");
}

TEST(the_library_reads_the_bundle_and_the_channel_of_a_recorded_store)
{
    Recording__Recording *recording = recording_load(RECORDED "/restart.bin");
    struct daemon *daemon = start_with_store(recording);
    struct stage stage = {.socket_path = daemon->socket.chars};

    script_run(script_inherit, &stage);
    assert_string_equal(stage.why, "");
    daemon_kill(daemon); /* its sessions would stand until this process exits */
    recording_free(recording);
}

TEST(every_recorded_field_keeps_its_number_and_type)
{
    char *recorded = file_read(RECORDED "/schema.txt"), *today = schema_text();

    assert_contains(recorded, "wire.Request.hello");
    for (char *line = recorded, *end; (end = strchr(line, '\n')); line = end + 1)
        if (!memmem(today, strlen(today), line, (size_t)(end - line) + 1))
            die("the protocol no longer has %.*s", (int)(end - line), line);
    free(today);
    free(recorded);
}
