/* Tickets: their use, their text, their life, and what they keep safe when a holder errs or dies. */

#include "tests/system/pool_helpers.h"

#define NODE (2 * MIB)
#define SIZE (256 * KIB)
#define PIECES (NODE / SIZE)

enum {
    VALUE = 0x5a
};

/* ---- A holder is another process, which does as it is told ---- */

enum order {
    OPEN,
    CHECK,
    WRITE,
    FREE,
    SHARE,
    CREATE,
};

struct message {
    enum order order;
    gpupool_ticket ticket;
    int64_t hold_ms;
    gpupool_status status;
};

ROLE(holder)
{
    gpupool *pool = test_connect(NULL);
    struct message message;
    void *memory = NULL;
    size_t size = 0;

    for (;;) {
        RECEIVE(parent, message);
        if (message.order == OPEN)
            message.status = gpupool_open(pool, &message.ticket, &memory, &size);
        if (message.order == CHECK)
            assert_true(size == SIZE && device_is_filled(test_device, memory, VALUE, SIZE));
        if (message.order == WRITE)
            device_fill(test_device, memory, VALUE + 1, SIZE);
        if (message.order == FREE)
            message.status = gpupool_free(pool, memory);
        if (message.order == CREATE) {
            memory = test_alloc(pool, SIZE, VALUE);
            test_alloc(pool, 2 * NODE, 0);
        }
        if (message.order == SHARE || message.order == CREATE)
            message.ticket = share_held(pool, memory, message.hold_ms);
        SEND(parent, message);
    }
}

static struct message converse(struct child *holder, struct message message)
{
    SEND(holder, message);
    RECEIVE(holder, message);
    return message;
}

static gpupool_status tell(struct child *holder, enum order order)
{
    return converse(holder, (struct message){.order = order}).status;
}

static struct child *holder_of(gpupool_ticket ticket)
{
    struct child *holder = child_start("holder", NULL);

    assert_int_equal(converse(holder, (struct message){.order = OPEN, .ticket = ticket}).status, GPUPOOL_OK);
    return holder;
}

/* ---- Use ---- */

TEST(another_process_gets_the_same_memory)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    void *below = test_alloc(pool, SIZE, 1), *memory = test_alloc(pool, SIZE, VALUE),
         *above = test_alloc(pool, SIZE, 2);
    struct child *holder = holder_of(share(pool, memory));

    tell(holder, CHECK);
    tell(holder, WRITE);
    assert_filled(memory, VALUE + 1, SIZE);
    assert_filled(below, 1, SIZE);
    assert_filled(above, 2, SIZE);
    assert_int_equal(stats_of(daemon).driver_allocations, 1);
}

TEST(a_ticket_is_given_once_the_streams_work_has_finished)
{
    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    gpupool_stream streams[] = {NULL, stream_new()};

    for (size_t i = 0; i < ARRAY_SIZE(streams); i++) {
        gpupool_share_options options = {.struct_size = sizeof(options), .stream = streams[i]};
        void *memory = alloc_on(pool, SIZE, streams[i]);
        gpupool_ticket ticket;

        device_fill_async(test_device, memory, VALUE, SIZE, streams[i]);
        assert_ok(gpupool_share(pool, memory, &options, &ticket));
        tell(holder_of(ticket), CHECK);
    }
}

TEST(each_open_is_one_reference)
{
    gpupool_range range;

    daemon_start(NULL);
    gpupool *owner = test_connect(NULL);
    gpupool *openers[] = {owner, test_connect(NULL)};

    for (size_t i = 0; i < ARRAY_SIZE(openers); i++) {
        gpupool *pool = openers[i];
        void *own = test_alloc(owner, 1000, VALUE);
        gpupool_ticket ticket = share(owner, own), again = share(owner, own);
        char *memory = open_ticket(pool, ticket);

        assert_memory_equal(&ticket, &again, sizeof(ticket));
        assert_ptr_equal(open_ticket(pool, ticket), memory);
        assert_ok(gpupool_free(owner, own));
        assert_status(gpupool_free(pool, memory + 256), GPUPOOL_E_INVALID);
        assert_ok(gpupool_free(pool, memory));
        assert_ok(gpupool_find(pool, memory + 999, &range));
        assert_true(range.base == memory && range.size == 1000 && range.device == test_device);
        assert_status(gpupool_find(pool, memory + 1000, &range), GPUPOOL_E_NOT_FOUND);
        assert_ok(gpupool_free(pool, memory));
        assert_status(gpupool_find(pool, memory, &range), GPUPOOL_E_NOT_FOUND);
        assert_status(gpupool_free(pool, memory), GPUPOOL_E_INVALID);
    }
}

TEST(a_thousand_tickets_can_be_out_at_once)
{
    static gpupool_ticket tickets[1000];
    static void *memory[ARRAY_SIZE(tickets)];
    struct daemon *daemon = daemon_start(NULL);
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);

    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++) {
        memory[i] = test_alloc(owner, 1, (unsigned char)i);
        tickets[i] = share(owner, memory[i]);
    }
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++) {
        char *opened = open_ticket(opener, tickets[i]);

        assert_ok(gpupool_free(owner, memory[i]));
        assert_filled(opened, (unsigned char)i, 1);
        assert_ok(gpupool_free(opener, opened));
    }
    assert_ok(gpupool_trim(opener));
    assert_ok(gpupool_trim(owner));
    assert_int_equal(stats_of(daemon).leased_bytes, 0);
}

TEST(a_stream_of_hand_offs_needs_one_node)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *owner = test_connect(&(gpupool_options){.alloc_timeout_ms = PATIENCE_MS}), *opener = test_connect(NULL);

    alloc_on(owner, SIZE, NULL);
    for (int i = 0; i < 50; i++) {
        void *memory = alloc_on(owner, SIZE, NULL);

        assert_ok(try_open(opener, share(owner, memory)));
        assert_ok(gpupool_free(owner, memory));
    }
}

TEST(bad_arguments_are_refused)
{
    gpupool_share_options options = {.struct_size = sizeof(options), .hold_ms = -2};
    gpupool_ticket ticket = {0};
    gpupool_ipc_info info;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    char *memory = alloc_on(pool, 1000, NULL), *freed = alloc_on(pool, 1000, NULL);
    void *wrong[] = {NULL, memory + 1, freed, &ticket};

    assert_ok(gpupool_free(pool, freed));
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
        assert_status(gpupool_share(pool, wrong[i], NULL, &ticket), GPUPOOL_E_INVALID);
        assert_status(gpupool_ipc_handle(pool, wrong[i], &info), GPUPOOL_E_INVALID);
    }
    assert_status(gpupool_share(pool, memory, NULL, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_share(pool, memory, &options, &ticket), GPUPOOL_E_INVALID);
    assert_status(gpupool_open(pool, NULL, wrong, NULL), GPUPOOL_E_INVALID);
    assert_status(gpupool_open(pool, &ticket, NULL, NULL), GPUPOOL_E_INVALID);
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
}

/* ---- Text ---- */

TEST_ON(ON_HOST, the_text_form_survives_pasting)
{
    const gpupool_ticket ticket = {{0x00, 0x01, 0xab, 0xff, [15] = 0x9c}};
    const char *const same[] = {"0001abff00000000000000000000009c", "0001ABFF00000000000000000000009C",
                                " \t0001abff00000000000000000000009c\r\n",
                                "\357\273\2770001abff00000000000000000000009c\n"};
    const char *const wrong[] = {"",
                                 "0001abff00000000000000000000009",
                                 "0001abff00000000000000000000009c0",
                                 "0001abff00000000 000000000000009c",
                                 "0x01abff00000000000000000000009c",
                                 "\033[2J"};
    char text[GPUPOOL_TICKET_TEXT_SIZE];
    gpupool_ticket parsed;

    gpupool_ticket_format(&ticket, text);
    assert_string_equal(text, same[0]);
    for (size_t i = 0; i < ARRAY_SIZE(same); i++) {
        memset(&parsed, 1, sizeof(parsed));
        assert_ok(gpupool_ticket_parse(same[i], &parsed));
        assert_memory_equal(&parsed, &ticket, sizeof(ticket));
    }
    for (size_t i = 0; i < ARRAY_SIZE(wrong); i++) {
        assert_status(gpupool_ticket_parse(wrong[i], &parsed), GPUPOOL_E_INVALID);
        assert_error_mentions("32 hexadecimal digits");
        assert_null(strchr(gpupool_last_error(), '\033'));
    }
    assert_status(gpupool_ticket_parse(NULL, &parsed), GPUPOOL_E_INVALID);
}

TEST(a_mistyped_ticket_opens_no_neighbour)
{
    gpupool_ticket tickets[16];

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    for (size_t i = 0; i < ARRAY_SIZE(tickets); i++)
        tickets[i] = share(pool, alloc_on(pool, 1, NULL));
    for (size_t bit = 0; bit < 8 * sizeof(tickets[0]); bit++) {
        gpupool_ticket mistyped = tickets[7];

        mistyped.bytes[bit / 8] ^= 1U << bit % 8;
        assert_status(try_open(pool, mistyped), GPUPOOL_E_NOT_FOUND);
    }
}

/* ---- Life ---- */

TEST(a_ticket_works_while_anyone_holds_it_and_never_after)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    void *memory = test_alloc(pool, SIZE, VALUE);
    gpupool_ticket ticket = share(pool, memory);
    struct child *first = holder_of(ticket);

    assert_ok(gpupool_free(pool, memory));
    struct child *second = holder_of(converse(first, (struct message){.order = SHARE}).ticket);
    assert_ok(tell(first, FREE));
    tell(second, CHECK);
    assert_ok(tell(second, FREE));
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);

    WAIT_UNTIL(overwrite_all(pool, SIZE) == PIECES);
    share(pool, test_alloc(pool, NODE, 1));
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
}

TEST(a_hold_outlives_the_sender_until_the_first_open)
{
    struct daemon *daemon = daemon_start(NULL);
    struct child *sender = child_start("holder", NULL);
    gpupool_ticket ticket = converse(sender, (struct message){.order = CREATE, .hold_ms = -1}).ticket;

    child_kill(sender);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == NODE);
    gpupool *pool = test_connect(NULL);
    char *memory = open_ticket(pool, ticket);
    assert_filled(memory, VALUE, SIZE);
    assert_ok(gpupool_free(pool, memory));
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
}

TEST(a_hold_ends_at_its_deadline)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "10ms"});
    gpupool *pool = test_connect(NULL);
    void *memory = alloc_on(pool, SIZE, NULL);
    uint64_t start = now_ns();
    gpupool_ticket ticket = share_held(pool, memory, 100);

    assert_ok(gpupool_free(pool, memory));
    WAIT_UNTIL(next_call_if_ipc(pool) && stats_of(daemon).reserved_bytes == 0);
    assert_true(now_ns() - start >= 100 * NS_PER_MS);
    assert_status(try_open(pool, ticket), GPUPOOL_E_NOT_FOUND);
}

/* ---- Safety ---- */

TEST(a_killed_owner_leaves_its_bytes_and_nothing_else)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.max_size = "8M"});
    struct child *owner = child_start("holder", NULL);
    gpupool *pool = test_connect(NULL);
    char *memory = open_ticket(pool, converse(owner, (struct message){.order = CREATE}).ticket);

    child_kill(owner);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == NODE);
    assert_int_equal(overwrite_all(pool, SIZE), 3 * PIECES);
    assert_filled(memory, VALUE, SIZE);

    assert_ok(gpupool_free(pool, memory));
    assert_ok(gpupool_trim(pool));
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 3 * NODE);
}

TEST(one_holders_double_free_does_not_harm_another)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *pool = test_connect(NULL);
    void *memory = test_alloc(pool, SIZE, VALUE);
    gpupool_ticket ticket = share(pool, memory);
    struct child *careless = holder_of(ticket), *careful = holder_of(ticket);

    assert_ok(tell(careless, FREE));
    assert_status(tell(careless, FREE), GPUPOOL_E_INVALID);
    assert_ok(gpupool_free(pool, memory));
    assert_status(gpupool_free(pool, memory), GPUPOOL_E_INVALID);
    assert_int_equal(overwrite_all(pool, SIZE), PIECES - 1);
    tell(careful, CHECK);

    child_kill(careful);
    WAIT_UNTIL(overwrite_all(pool, SIZE) == PIECES);
}

TEST_ON(ON_GPU, a_range_returns_only_after_its_openers_work)
{
    daemon_start(&(struct daemon_options){.max_size = "2M"});
    gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);
    gpupool_stream stream = stream_new();

    alloc_on(owner, SIZE, NULL);
    void *memory = alloc_on(owner, SIZE, NULL);
    char *opened = open_ticket(opener, share(owner, memory));
    struct device_gate *gate = device_gate_close(test_device, stream);
    device_fill_async(test_device, opened, 1, SIZE, stream);
    assert_ok(gpupool_free_async(opener, opened, stream));
    assert_ok(gpupool_free(owner, memory));

    assert_int_equal(overwrite_all(owner, SIZE), PIECES - 2);
    device_gate_open(gate);
    WAIT_UNTIL(overwrite_all(owner, SIZE) == PIECES - 1);
}

TEST(a_node_that_an_opener_has_mapped_is_not_lent_again)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "1h"});
    gpupool *pool = test_connect(NULL);
    void *memory = alloc_on(pool, SIZE, NULL);
    struct child *holder = holder_of(share(pool, memory));

    assert_ok(tell(holder, FREE));
    gpupool_disconnect(pool);
    alloc_on(test_connect(NULL), SIZE, NULL);
    assert_int_equal(stats_of(daemon).driver_allocations, 2);
    if (test_variant == ON_IPC)
        child_kill(holder); /* which makes no call that could close the handle */
    WAIT_UNTIL((daemon_release(daemon), stats_of(daemon).reserved_bytes == NODE));
}

ROLE(opening_many)
{
    gpupool *pool = test_connect(NULL);
    gpupool_ticket ticket;

    for (;;) {
        RECEIVE(parent, ticket);
        assert_ok(try_open(pool, ticket));
        child_signal(parent);
    }
}

TEST_ON(ON_HOST | ON_VMM | NEEDS_FAKE, an_idle_opener_lets_go_of_what_it_has_mapped)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.idle_timeout = "50ms"});
    gpupool *pool = test_connect(NULL);
    struct child *opener = child_start("opening_many", NULL);

    for (size_t i = 1; i <= 200; i++) {
        void *memory = alloc_on(pool, i * 40 * KIB, NULL);
        gpupool_ticket ticket = share(pool, memory);

        SEND(opener, ticket);
        child_await(opener);
        assert_ok(gpupool_free(pool, memory));
    }
    WAIT_UNTIL(test_device == GPUPOOL_HOST ? process_mappings(opener->pid, "memfd:gpupool") == 0
                                           : fake_bytes_in_use(0) == 0);
    WAIT_UNTIL(stats_of(daemon).reserved_bytes == 0);
}

/* ---- Kinds ---- */

TEST_ON(ON_GPU, a_ticket_of_the_other_kind_names_the_option)
{
    bool ipc = test_variant == ON_IPC;

    daemon_start(&(struct daemon_options){.sharing = "auto"});
    gpupool *owner = test_connect(&(gpupool_options){.sharing = ipc ? GPUPOOL_SHARING_IPC : GPUPOOL_SHARING_VMM});
    gpupool *other = test_connect(&(gpupool_options){.sharing = ipc ? GPUPOOL_SHARING_VMM : GPUPOOL_SHARING_IPC});
    gpupool_ticket ticket = share(owner, test_alloc(owner, SIZE, VALUE));

    assert_status(try_open(other, ticket), GPUPOOL_E_INVALID);
    assert_error_mentions("sharing");
    tell(holder_of(ticket), CHECK);
}

TEST_ON(ON_IPC | NEEDS_FAKE, a_ticket_whose_handle_the_driver_refuses_names_the_option)
{
    daemon_start(NULL);
    struct child *owner = child_start("holder", NULL);
    gpupool_ticket ticket = converse(owner, (struct message){.order = CREATE}).ticket;

    fake_set(FAKECUDA_REFUSE_IPC, 1);
    assert_status(try_open(test_connect(NULL), ticket), GPUPOOL_E_DRIVER);
    assert_error_mentions("sharing = vmm");
}

ROLE(without_the_library)
{
    struct handle {
        char bytes[64];
    } handle;
    int (*open_handle)(char **, struct handle, unsigned) =
        (__typeof__(open_handle))device_driver_symbol("cuIpcOpenMemHandle_v2");
    int (*close_handle)(char *) = (__typeof__(close_handle))device_driver_symbol("cuIpcCloseMemHandle");
    gpupool_ipc_info info;
    char *base;

    RECEIVE(parent, info);
    memcpy(&handle, info.handle, sizeof(handle));
    device_make_current(test_device);
    assert_int_equal(open_handle(&base, handle, 1), 0);
    assert_int_equal(info.size, SIZE);
    assert_filled(base + info.offset, VALUE, SIZE);
    assert_int_equal(close_handle(base), 0);
}

TEST_ON(ON_IPC, a_raw_handle_opens_anywhere_and_its_node_is_never_lent_again)
{
    struct daemon *daemon = daemon_start(NULL);
    gpupool_ipc_info info;

    for (uint64_t by_opener = 0; by_opener < 2; by_opener++) {
        gpupool *owner = test_connect(NULL), *opener = test_connect(NULL);
        struct child *stranger = child_start("without_the_library", NULL);

        test_alloc(owner, SIZE, 1);
        void *memory = alloc_on(owner, SIZE, NULL);
        device_fill_async(test_device, memory, VALUE, SIZE, NULL);
        assert_ok(by_opener ? gpupool_ipc_handle(opener, open_ticket(opener, share(owner, memory)), &info)
                            : gpupool_ipc_handle(owner, memory, &info));
        SEND(stranger, info);
        child_finish(stranger);
        gpupool_disconnect(opener);
        gpupool_disconnect(owner);
        WAIT_UNTIL(stats_of(daemon).driver_frees == by_opener + 1);
    }
}

TEST_ON(ON_HOST | ON_VMM, other_kinds_have_no_raw_handle)
{
    gpupool_ipc_info info;

    daemon_start(NULL);
    gpupool *pool = test_connect(NULL);
    assert_status(gpupool_ipc_handle(pool, alloc_on(pool, 1, NULL), &info), GPUPOOL_E_INVALID);
    assert_error_mentions(test_variant == ON_HOST ? "host memory" : "sharing = ipc");
}
