/* Named tenants: whoever connects to a tenant's socket is that tenant, and nothing more. */
#include <sys/stat.h>

#include "tests/support/bundles.h"
#include "tests/support/raw.h"

#define VISION "[tenant vision]\nmax_size = 8M\n"
#define SPEECH "[tenant speech]\n"

static struct path file_of(const char *tenant, const char *suffix)
{
    char name[128];

    snprintf(name, sizeof(name), "%s/gpupool.sock%s", tenant, suffix);
    return scratch_path(name);
}

static gpupool *connect_as(const char *tenant)
{
    return test_connect(&(gpupool_options){.socket_path = file_of(tenant, "").chars});
}

static bool is_served(const char *tenant)
{
    return access(file_of(tenant, "").chars, F_OK) == 0;
}

#define ctl_as(tenant, ...) program_run(NULL, "gpupoolctl", "--socket", file_of(tenant, "").chars, __VA_ARGS__, NULL)
#define ctl(...) program_run(NULL, "gpupoolctl", __VA_ARGS__, NULL)

static void reload(struct daemon *daemon, const char *config)
{
    unsigned before = daemon_logged(daemon, "reloaded the config");

    daemon_reload(daemon, config);
    WAIT_UNTIL(daemon_logged(daemon, "reloaded the config") > before);
}

TEST_ON(ON_HOST | ON_VMM, tenants_of_one_uid_share_nothing)
{
    daemon_start(&(struct daemon_options){.config = VISION SPEECH, .max_size = "32M"});
    gpupool *vision = connect_as("vision"), *colleague = connect_as("vision"), *speech = connect_as("speech");
    gpupool_bundle *bundle;
    gpupool_ticket ticket;
    void *pointer;

    sample_publish(vision, "model", MIB, 1, NULL);
    assert_int_equal(bundle_listed(speech, NULL).count, 0);
    assert_status(gpupool_bundle_open(speech, "model", NULL, &bundle), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("tenant speech has no bundle");
    assert_status(gpupool_bundle_open(speech, "~vision/model", NULL, &bundle), GPUPOOL_E_DENIED);
    assert_error_mentions("tenant speech may not open bundle '~vision/model'");
    assert_status(gpupool_bundle_remove(speech, "~vision/model"), GPUPOOL_E_DENIED);
    assert_status(gpupool_bundle_open(speech, "~visoin/model", NULL, &bundle), GPUPOOL_E_INVALID);
    assert_error_mentions("no such tenant");
    sample_publish(speech, "model", MIB, 2, NULL);
    assert_named_sample(colleague, "model", 1);
    assert_named_sample(speech, "model", 2);

    assert_ok(gpupool_share(vision, test_alloc(vision, MIB, 3), NULL, &ticket));
    assert_status(gpupool_open(speech, &ticket, &pointer, NULL), GPUPOOL_E_DENIED);
    assert_status(gpupool_open(test_connect(NULL), &ticket, &pointer, NULL), GPUPOOL_E_DENIED);
    assert_ok(gpupool_open(colleague, &ticket, &pointer, NULL));
    assert_filled(pointer, 3, MIB);

    assert_status(gpupool_alloc(colleague, test_device, 8 * MIB, &pointer), GPUPOOL_E_QUOTA);
    assert_error_mentions("tenant vision uses");
    assert_status(gpupool_alloc(speech, test_device, 30 * MIB, &pointer), GPUPOOL_E_NO_MEMORY);
    assert_error_mentions("another tenant holds the most");
    test_alloc(speech, 16 * MIB, 4);

    static const char *const listings[] = {"stats", "clients", "ls"};
    for (size_t i = 0; i < ARRAY_SIZE(listings); i++) {
        assert_null(strstr(ctl_as("speech", listings[i], "--json").output, "vision"));
        assert_contains(ctl_as("vision", listings[i], "--json").output, "\"vision\"");
    }
    bundles_remove_all(vision);
    bundles_remove_all(speech);
}

TEST_ON(ON_HOST, an_owner_lets_in_everybody_or_one_tenant)
{
    daemon_start(&(struct daemon_options){.config = VISION SPEECH "[tenant root]\n"});
    gpupool *vision = connect_as("vision"), *speech = connect_as("speech"), *third = connect_as("root");
    gpupool_channel_options to_speech = {.struct_size = sizeof(to_speech), .group = "speech", .mode = 0640};
    char name[GPUPOOL_MAX_TENANT_NAME + 1];
    gpupool_consumer *consumer;
    gpupool_bundle *bundle;
    uint32_t id;

    sample_publish(vision, "public", KIB, 1, BUNDLE_OPTIONS(.mode = 0644));
    sample_publish(vision, "theirs", KIB, 2, BUNDLE_OPTIONS(.group = "speech", .mode = 0640));
    assert_named_sample(third, "~vision/public", 1);
    assert_named_sample(speech, "~vision/theirs", 2);
    assert_status(gpupool_bundle_open(third, "~vision/theirs", NULL, &bundle), GPUPOOL_E_DENIED);
    assert_status(gpupool_bundle_remove(speech, "~vision/theirs"), GPUPOOL_E_DENIED);
    assert_string_equal(ctl_as("speech", "ls", "--names").output, "~vision/public\n~vision/theirs\n");
    assert_contains(ctl_as("speech", "ls", "--json").output, "\"group\": \"speech\"");

    assert_ok(gpupool_tenant(vision, &id));
    assert_int_equal(bundle_listed(speech, "~vision/public").last.owner, id);
    assert_ok(gpupool_tenant_name(speech, id, name));
    assert_string_equal(name, "vision");
    assert_ok(gpupool_tenant_name(speech, id + 1, name));
    assert_string_equal(name, "");

    assert_ok(gpupool_consumer_open(vision, "frames", &to_speech, &consumer));
    assert_ok(gpupool_consumer_open(speech, "~vision/frames", NULL, &consumer));
    assert_status(gpupool_consumer_open(third, "~vision/frames", NULL, &consumer), GPUPOOL_E_DENIED);

    /* The process's own groups count for nothing on a tenant's socket. */
    char gid[16];
    snprintf(gid, sizeof(gid), "%u", getegid());
    assert_status(sample_create(vision, "other", 1, BUNDLE_OPTIONS(.group = gid), &bundle), GPUPOOL_E_DENIED);

    /* A tenant goes before the user of that name, who is then listed by number. */
    gpupool *user = test_connect(NULL);
    sample_publish(third, "m", KIB, 3, BUNDLE_OPTIONS(.mode = 0644));
    sample_publish(user, "m", KIB, 4, BUNDLE_OPTIONS(.mode = 0644));
    assert_named_sample(speech, "~root/m", 3);
    if (geteuid() == 0)
        assert_contains(ctl_as("speech", "ls", "--names").output, "~0/m\n");
    assert_ok(gpupool_bundle_remove(third, "m"));
    assert_ok(gpupool_bundle_remove(user, "m"));
    bundles_remove_all(vision);
}

ROLE(turned_away)
{
    gpupool *pool;

    assert_status(gpupool_connect(NULL, &pool), GPUPOOL_E_DENIED);
}

ROLE(member)
{
    assert_named_sample(test_connect(NULL), "model", 1);
}

/* A folder that is open already is reached as a container's mount is, without passing those above it. */
ROLE(in_container)
{
    assert_int_equal(setgid(UID_BOB), 0);
    assert_int_equal(chdir(getenv("MOUNT")), 0);
    assert_int_equal(setuid(UID_BOB), 0);
    assert_named_sample(test_connect(&(gpupool_options){.socket_path = "gpupool.sock"}), "model", 1);
}

TEST_ON(ON_HOST | NEEDS_ROOT, any_uid_in_a_container_connects_and_other_users_do_not)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = VISION});
    char socket[PATH_SIZE + 32], mount[PATH_SIZE + 32];
    gpupool *vision = connect_as("vision");

    snprintf(socket, sizeof(socket), "GPUPOOL_SOCKET=%s", file_of("vision", "").chars);
    snprintf(mount, sizeof(mount), "MOUNT=%s", file_of("vision", ".d/mount").chars);
    const struct process_options alice = {.uid = UID_ALICE, .group = GID_TEAM, .env = {socket}};
    sample_publish(vision, "model", KIB, 1, NULL);

    child_finish(child_start("in_container", &(struct process_options){.env = {mount}}));
    child_finish(child_start("turned_away", &alice));
    reload(daemon, VISION "socket_mode = 0660\nsocket_group = 61100\n");
    child_finish(child_start("member", &alice));
    child_finish(child_start("turned_away", &(struct process_options){.uid = UID_BOB, .env = {socket}}));
    reload(daemon, VISION);
    child_finish(child_start("turned_away", &alice));
    bundles_remove_all(vision);
}

ROLE(namesake)
{
    gpupool *pool;

    assert_status(gpupool_connect(NULL, &pool), GPUPOOL_E_DENIED);
    assert_error_mentions("the id of a named tenant");
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_uid_cannot_pass_for_a_tenant)
{
    uint32_t id;

    daemon_start(&(struct daemon_options){.config = VISION});
    assert_ok(gpupool_tenant(connect_as("vision"), &id));
    child_finish(child_start("namesake", &(struct process_options){.uid = id}));
}

TEST_ON(ON_HOST | ON_VMM, a_tenant_survives_restarts_with_its_socket_and_what_it_holds)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = VISION SPEECH, .managed = true});
    gpupool *vision = connect_as("vision");
    void *held = test_alloc(vision, 4 * MIB, 7), *more;
    gpupool_bundle *bundle;

    sample_publish(vision, "model", 2 * MIB, 1, NULL);
    assert_true(manager_stored_fd(daemon->manager, "fd-ffffffff90265684") >= 0); /* later releases look for it there */
    for (int signal = SIGTERM; signal; signal = signal == SIGTERM ? SIGKILL : 0) {
        (signal == SIGTERM ? daemon_terminate : daemon_kill)(daemon);
        /* A client that comes meanwhile waits in the socket. */
        int early = raw_dial(file_of("speech", "").chars);
        assert_true(early >= 0 && close(early) == 0);
        daemon_launch(daemon);

        assert_named_sample(vision, "model", 1);
        assert_filled(held, 7, 4 * MIB);
        assert_status(gpupool_alloc(connect_as("vision"), test_device, 4 * MIB, &more), GPUPOOL_E_QUOTA);
        assert_status(gpupool_bundle_open(connect_as("speech"), "~vision/model", NULL, &bundle), GPUPOOL_E_DENIED);
        assert_int_equal(bundle_listed(test_connect(NULL), "model").count, 0);
    }
    bundles_remove_all(vision);
}

TEST_ON(ON_HOST, a_tenant_that_leaves_keeps_what_it_has_and_gets_no_more)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct stat first, later;
    void *more;

    reload(daemon, VISION SPEECH);
    gpupool *vision = connect_as("vision");
    void *held = test_alloc(vision, 2 * MIB, 7);
    sample_publish(vision, "model", KIB, 1, BUNDLE_OPTIONS(.mode = 0644));
    assert_int_equal(stat(file_of("vision", ".d/mount").chars, &first), 0);

    reload(daemon, SPEECH);
    assert_false(is_served("vision"));
    assert_int_equal(daemon_logged(daemon, "tenant vision has left the config, and gets no more"), 1);
    assert_status(gpupool_alloc(vision, test_device, 2 * MIB, &more), GPUPOOL_E_QUOTA);
    assert_error_mentions("no longer in the daemon's config");
    assert_filled(held, 7, 2 * MIB);
    gpupool_disconnect(vision);

    /* Speech leaves while the daemon is down. */
    file_write(daemon->config.chars, "");
    daemon_restart(daemon, SIGKILL);
    assert_false(is_served("speech"));
    daemon_restart(daemon, SIGTERM);
    assert_string_equal(ctl("ls", "--names").output, "~vision/model\n");
    assert_contains(ctl("ls", "~speech/model").output, "no such tenant");

    /* A container that has run all along has the folder that it had. */
    reload(daemon, VISION);
    assert_int_equal(stat(file_of("vision", ".d/mount").chars, &later), 0);
    assert_int_equal(later.st_ino, first.st_ino);
    vision = connect_as("vision");
    assert_named_sample(vision, "model", 1);
    bundles_remove_all(vision);
    gpupool_disconnect(vision);
    reload(daemon, "");
}

TEST_ON(ON_HOST, tenants_can_swap_their_sockets)
{
    char config[2][4 * PATH_SIZE], name[GPUPOOL_MAX_TENANT_NAME + 1];
    uint32_t id;

    for (int i = 0; i < 2; i++)
        snprintf(config[i], sizeof(config[i]), "[tenant a]\nsocket = %s\n[tenant b]\nsocket = %s\n",
                 file_of(i ? "right" : "left", "").chars, file_of(i ? "left" : "right", "").chars);
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = config[0], .managed = true});
    reload(daemon, config[1]);
    daemon_restart(daemon, SIGKILL);
    gpupool *left = connect_as("left");
    assert_ok(gpupool_tenant(left, &id));
    assert_ok(gpupool_tenant_name(left, id, name));
    assert_string_equal(name, "b");
}

TEST_ON(ON_HOST, a_restart_gives_no_tenant_the_socket_of_another)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = VISION, .managed = true});
    char config[2 * PATH_SIZE];

    sample_publish(connect_as("vision"), "model", KIB, 1, NULL);
    snprintf(config, sizeof(config), SPEECH "socket = %s\n" VISION, file_of("vision", "").chars);
    reload(daemon, config);
    daemon_restart(daemon, SIGKILL);
    gpupool *vision = connect_as("vision");
    assert_named_sample(vision, "model", 1);
    assert_int_equal(daemon_logged(daemon, "tenant speech has no socket"), 2);
    bundles_remove_all(vision);
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_user_and_a_tenant_of_one_name_have_figures_of_their_own)
{
    daemon_start(&(struct daemon_options){.config = "[users]\nmax_size = 8M\n[tenant root]\n"});
    struct program_result metrics = ctl("stats", "--prometheus");

    assert_contains(metrics.output, "gpupool_user_quota_bytes{user=\"root\",device=\"host\"} 8388608\n");
    assert_contains(metrics.output, "gpupool_user_sessions{user=\"root\"} 0\n");
    assert_contains(metrics.output, "gpupool_user_sessions{user=\"0\"} 1\n");
}

TEST_ON(ON_HOST, a_socket_that_cannot_be_made_harms_nothing_and_is_tried_again)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = VISION SPEECH, .managed = true});
    struct path inner = file_of("vision", ".d/mount/gpupool.sock"), precious = scratch_path("precious");
    struct stat file;

    /* A container that can write to its folder plants a link there, and then a folder. */
    file_write(precious.chars, "kept");
    assert_true(chmod(precious.chars, 0600) == 0 && unlink(inner.chars) == 0);
    assert_int_equal(symlink(precious.chars, inner.chars), 0);
    reload(daemon, VISION SPEECH);
    gpupool_disconnect(connect_as("vision"));
    assert_true(stat(precious.chars, &file) == 0 && file.st_mode == (S_IFREG | 0600));

    assert_true(unlink(inner.chars) == 0 && mkdir(inner.chars, 0700) == 0);
    daemon_restart(daemon, SIGKILL);
    assert_int_equal(daemon_logged(daemon, "tenant vision has no socket"), 1);
    assert_contains(ctl("doctor").output, "vision has no socket");
    test_alloc(connect_as("speech"), KIB, 1);

    /* Neither a file nor the daemon's own socket is replaced, and nor is another daemon's tenant. */
    assert_int_equal(rmdir(inner.chars), 0);
    const char *const taken[] = {precious.chars, daemon->socket.chars};
    for (size_t i = 0; i < ARRAY_SIZE(taken); i++) {
        char config[2 * PATH_SIZE];
        snprintf(config, sizeof(config), VISION "socket = %s\n" SPEECH, taken[i]);
        reload(daemon, config);
        assert_int_equal(daemon_logged(daemon, "exists already"), i + 1);
    }
    reload(daemon, VISION SPEECH);
    sample_publish(connect_as("vision"), "model", KIB, 1, NULL);
    struct daemon *second = daemon_start(&(struct daemon_options){.config = VISION});
    assert_int_equal(daemon_logged(second, "another tenant or daemon has"), 1);
    daemon_finish(second);
    gpupool *vision = connect_as("vision");
    assert_named_sample(vision, "model", 1);
    bundles_remove_all(vision);
}

TEST_ON(ON_HOST, without_a_store_the_sockets_go_with_the_daemon)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = VISION});

    WAIT_UNTIL(is_served("vision"));
    daemon_terminate(daemon);
    assert_false(is_served("vision"));
    daemon_launch(daemon);
    daemon_restart(daemon, SIGKILL);
    gpupool_disconnect(test_connect(NULL));
    test_alloc(connect_as("vision"), KIB, 1);
}

TEST_ON(ON_HOST | NEEDS_ROOT, the_observer_lists_everything_and_may_use_nothing)
{
    daemon_start(&(struct daemon_options){.config = "[daemon]\nobserver = 61001\n" VISION});
    const struct process_options observer = {.uid = UID_ALICE, .namespaces = CONTAINER}, other = {.uid = UID_BOB};
    gpupool *vision = connect_as("vision");
    gpupool_producer *producer;

    sample_publish(vision, "model", MIB, 1, NULL);
    assert_ok(gpupool_producer_open(vision, "frames", GPUPOOL_HOST, KIB, 2, NULL, &producer));
    struct program_result seen = program_run(&observer, "gpupoolctl", "stats", "--prometheus", NULL);
    assert_contains(seen.output, "gpupool_user_sessions{user=\"vision\"} 1");
    assert_contains(seen.output, "gpupool_bundle_bytes{user=\"vision\",name=\"model\"");
    assert_contains(seen.output, "gpupool_channel_bytes{user=\"vision\",name=\"frames\"");
    assert_null(strstr(program_run(&other, "gpupoolctl", "stats", "--prometheus", NULL).output, "vision"));

    assert_contains(program_run(&observer, "gpupoolctl", "cat", "~vision/model", "data", NULL).output, "may not open");
    assert_int_equal(program_run(&observer, "gpupoolctl", "rm", "~vision/model", NULL).status, 1);
    assert_named_sample(vision, "model", 1);
    gpupool_producer_close(producer);
    bundles_remove_all(vision);
}

ROLE(former_observer)
{
    gpupool *pool = test_connect(NULL);

    assert_int_equal(bundle_listed(pool, NULL).count, 1);
    child_signal(parent);
    child_await(parent);
    assert_int_equal(bundle_listed(pool, NULL).count, 0);
}

TEST_ON(ON_HOST | NEEDS_ROOT, a_reload_ends_the_view_of_an_observer_who_is_connected)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.config = "[daemon]\nobserver = 61001\n" VISION});
    gpupool *vision = connect_as("vision");

    sample_publish(vision, "model", KIB, 1, NULL);
    struct child *observer = child_start("former_observer", &(struct process_options){.uid = UID_ALICE});
    child_await(observer);
    reload(daemon, VISION);
    child_signal(observer);
    child_finish(observer);
    bundles_remove_all(vision);
}
