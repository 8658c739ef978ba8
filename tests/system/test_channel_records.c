/* What a cell says that it holds: its own array, and the fields of a record. */
#include <gpupool/binding.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "proto/channel_annex.h"
#include "proto/channel_board.h"
#include "proto/channel_record.h"
#include "tests/system/channel.h"

#define SHAPE(...) ARRAY_SIZE(((uint64_t[]){__VA_ARGS__})), ((uint64_t[]){__VA_ARGS__})

struct pair {
    gpupool *pool;
    gpupool_producer *producer;
    gpupool_consumer *consumer;
};

static struct pair open_pair(gpupool *pool, unsigned cells, const gpupool_channel_options *options)
{
    gpupool_consumer *consumer = open_consumer(pool, options);

    return (struct pair){pool, open_producer(pool, cells, options), consumer};
}

static gpupool_cell take(gpupool_consumer *consumer)
{
    gpupool_cell cell;

    assert_ok(gpupool_receive(consumer, PATIENCE_MS, &cell));
    return cell;
}

static gpupool_cell pass(const struct pair *pair, gpupool_cell *cell)
{
    assert_ok(gpupool_send(pair->producer, cell));
    return take(pair->consumer);
}

static gpupool_field field_named(const gpupool_cell *cell, const char *name)
{
    gpupool_field field;

    assert_ok(gpupool_field_find(cell, name, &field));
    assert_string_equal(field.name, name);
    return field;
}

static void write_sample(gpupool_cell *cell, unsigned char id)
{
    void *image, *boxes;

    assert_ok(gpupool_field_add_array(cell, "image", GPUPOOL_DTYPE_U8, SHAPE(10, 10, 3), &image));
    assert_ok(gpupool_field_set_int(cell, "id", id));
    assert_ok(gpupool_field_add_array(cell, "boxes", GPUPOOL_DTYPE_F32, SHAPE(1 + id % 8, 4), &boxes));
    assert_ok(gpupool_field_set_text(cell, "größe", "café"));
    device_fill(cell->device, image, id, 300);
    device_fill(cell->device, boxes, id + 1, (1 + id % 8) * 16);
}

static void assert_sample(const gpupool_cell *cell, unsigned char id)
{
    gpupool_field image = field_named(cell, "image"), boxes = field_named(cell, "boxes");
    const char *text;
    int64_t number;

    assert_int_equal(gpupool_field_count(cell), 4);
    assert_true(image.kind == GPUPOOL_FIELD_ARRAY && image.dtype == GPUPOOL_DTYPE_U8 && image.device == test_device);
    assert_true(image.ndim == 3 && image.shape[2] == 3 && image.size == 300 && image.data == cell->data);
    assert_true(boxes.dtype == GPUPOOL_DTYPE_F32 && boxes.ndim == 2 && boxes.shape[0] == 1U + id % 8);
    assert_ptr_equal(boxes.data, (char *)cell->data + 512);
    assert_int_equal(cell->size, 512 + boxes.size);
    assert_filled(image.data, id, image.size);
    assert_filled(boxes.data, id + 1, boxes.size);
    assert_ok(gpupool_field_get_int(cell, "id", &number));
    assert_int_equal(number, id);
    assert_ok(gpupool_field_get_text(cell, "größe", &text));
    assert_string_equal(text, "café");
    assert_int_equal(field_named(cell, "id").device, GPUPOOL_HOST);
}

static void send_sample(gpupool_producer *producer, unsigned char id)
{
    gpupool_cell cell = acquire(producer);

    write_sample(&cell, id);
    assert_sample(&cell, id);
    assert_ok(gpupool_send(producer, &cell));
}

static void consume_sample(gpupool_consumer *consumer, unsigned char id)
{
    gpupool_cell cell = take(consumer);

    assert_sample(&cell, id);
    assert_ok(gpupool_release(consumer, &cell));
}

TEST(fields_arrive_in_their_order_and_may_change_from_cell_to_cell)
{
    static const char *const names[] = {"image", "id", "boxes", "größe"};
    struct pair pair = open_pair(start_pool(), 3, NULL);
    gpupool_field field;

    for (unsigned char id = 0; id < 12; id++) {
        send_sample(pair.producer, id);
        if (id >= 2)
            consume_sample(pair.consumer, id - 2);
    }
    gpupool_cell cell = take(pair.consumer);
    for (unsigned i = 0; i < ARRAY_SIZE(names); i++) {
        assert_ok(gpupool_field_at(&cell, i, &field));
        assert_string_equal(field.name, names[i]);
    }
    assert_status(gpupool_field_at(&cell, 4, &field), GPUPOOL_E_NOT_FOUND);
    assert_status(gpupool_field_find(&cell, "mask", &field), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("no field 'mask'; its fields are 'image', 'id', 'boxes', 'größe'");
    assert_status(gpupool_cell_get_array(&cell, &field), GPUPOOL_E_NOT_FOUND);
}

static void note_name(const gpupool_field *field, void *names)
{
    snprintf(strchr(names, '\0'), 16, "%s ", field->name);
}

TEST_ON(ON_HOST, a_binding_reads_all_that_a_cell_holds_in_one_pass)
{
    struct pair pair = open_pair(start_pool(), 2, NULL);
    char names[128] = "";
    gpupool_field own;

    send_sample(pair.producer, 1);
    gpupool_cell cell = take(pair.consumer);
    assert_ok(gpupool_cell_visit(&cell, &own, note_name, names));
    assert_null(own.name);

    cell = acquire(pair.producer);
    assert_ok(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_I16, SHAPE(20, 7)));
    assert_ok(gpupool_field_set_int(&cell, "last", 1));
    assert_ok(gpupool_cell_visit(&cell, &own, note_name, names));
    assert_int_equal(own.size, 280);
    assert_string_equal(names, "image id boxes größe last ");
    assert_status(gpupool_cell_visit(&cell, &own, NULL, NULL), GPUPOOL_E_INVALID);
}

TEST(the_own_array_has_the_documented_header_and_fields_follow_it)
{
    unsigned char expected[GPUPOOL_CELL_META_SIZE] = {'G', 'P', 'A', '1', GPUPOOL_DTYPE_I16, 2};
    struct pair pair = open_pair(start_pool(), 1, NULL);
    gpupool_cell cell = acquire(pair.producer);
    gpupool_field own;
    const void *meta;
    size_t size;
    void *mask;

    memcpy(expected + 6, &(uint16_t){5}, 2);
    memcpy(expected + 8, (uint64_t[]){20, 7}, 16);
    memcpy(expected + 136, "stamp", 6);
    assert_ok(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_U8, SHAPE(2, 3, 4)));
    assert_ok(gpupool_cell_set_meta(&cell, "stamp", 5));
    assert_ok(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_I16, SHAPE(20, 7)));
    assert_int_equal(cell.size, 280);
    assert_ok(gpupool_field_add_array(&cell, "mask", GPUPOOL_DTYPE_BOOL, SHAPE(9), &mask));
    assert_ptr_equal(mask, (char *)cell.data + 512);
    assert_status(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_U8, SHAPE(1)), GPUPOOL_E_INVALID);

    cell = pass(&pair, &cell);
    assert_memory_equal(cell.meta, expected, sizeof(expected));
    assert_ok(gpupool_cell_get_array(&cell, &own));
    assert_true(own.data == cell.data && own.size == 280 && own.dtype == GPUPOOL_DTYPE_I16 && own.name[0] == '\0');
    assert_true(own.ndim == 2 && own.shape[0] == 20 && own.shape[1] == 7 && own.device == test_device);
    assert_ok(gpupool_cell_get_meta(&cell, &meta, &size));
    assert_true(meta == cell.meta + 136 && size == 5);
    assert_int_equal(field_named(&cell, "mask").size, 9);

    cell.meta[8] = cell.meta[15] = 1;
    assert_status(gpupool_cell_get_array(&cell, &own), GPUPOOL_E_PROTOCOL);
    cell.meta[6] = cell.meta[7] = 1;
    assert_status(gpupool_cell_get_meta(&cell, &meta, &size), GPUPOOL_E_PROTOCOL);
}

TEST(a_reused_cell_shows_no_old_fields_and_plain_bytes_are_an_array)
{
    struct pair pair = open_pair(start_pool(), 1, NULL);
    gpupool_field field;
    const void *meta;
    size_t size;

    send_sample(pair.producer, 1);
    consume_sample(pair.consumer, 1);
    gpupool_cell cell = acquire(pair.producer);
    assert_int_equal(gpupool_field_count(&cell), 0);
    write_sample(&cell, 2);
    assert_ok(gpupool_discard(pair.producer, &cell));

    send_value(pair.producer, 3);
    cell = receive(pair.consumer);
    assert_int_equal(gpupool_field_count(&cell), 0);
    assert_status(gpupool_field_find(&cell, "id", &field), GPUPOOL_E_NOT_FOUND);
    assert_error_mentions("it has no fields");
    assert_ok(gpupool_cell_get_array(&cell, &field));
    assert_true(field.dtype == GPUPOOL_DTYPE_U8 && field.ndim == 1 && field.shape[0] == CELL_SIZE);
    assert_ok(gpupool_cell_get_meta(&cell, &meta, &size));
    assert_true(meta == cell.meta && size == GPUPOOL_CELL_META_SIZE);
}

TEST(arrays_may_be_empty_or_have_no_dimensions_and_a_record_may_have_only_values)
{
    struct pair pair = open_pair(start_pool(), 3, NULL);
    gpupool_cell cell = acquire(pair.producer);
    gpupool_field field;
    void *data;

    assert_ok(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_F64, 0, NULL));
    assert_ok(gpupool_field_add_array(&cell, "one", GPUPOOL_DTYPE_I32, 0, NULL, &data));
    assert_ok(gpupool_field_add_array(&cell, "rest", GPUPOOL_DTYPE_U8, SHAPE(CELL_SIZE - 512), &data));
    assert_ok(gpupool_field_add_array(&cell, "boxes", GPUPOOL_DTYPE_F32, SHAPE(0, 4), &data));
    cell = pass(&pair, &cell);
    assert_ok(gpupool_cell_get_array(&cell, &field));
    assert_true(field.ndim == 0 && field.size == 8 && cell.size == CELL_SIZE);
    field = field_named(&cell, "one");
    assert_true(field.kind == GPUPOOL_FIELD_ARRAY && field.ndim == 0 && field.size == 4);
    field = field_named(&cell, "boxes");
    assert_true(field.ndim == 2 && field.shape[0] == 0 && field.shape[1] == 4 && field.size == 0);

    cell = acquire(pair.producer);
    assert_ok(gpupool_cell_set_array(&cell, GPUPOOL_DTYPE_F32, SHAPE(3, 0)));
    cell = pass(&pair, &cell);
    assert_ok(gpupool_cell_get_array(&cell, &field));
    assert_true(field.ndim == 2 && field.shape[0] == 3 && field.size == 0 && cell.size == 0);

    cell = acquire(pair.producer);
    cell.size = 0;
    assert_ok(gpupool_field_set_value(&cell, "none", GPUPOOL_FIELD_NONE, 0, NULL, 0));
    assert_ok(gpupool_field_set_text(&cell, "text", ""));
    cell = pass(&pair, &cell);
    assert_status(gpupool_cell_get_array(&cell, &field), GPUPOOL_E_NOT_FOUND);
    assert_int_equal(field_named(&cell, "none").kind, GPUPOOL_FIELD_NONE);
    assert_string_equal(field_named(&cell, "text").data, "");
}

#define set_scalar(cell, dtype, type, value)                                                                           \
    assert_ok(gpupool_field_set_value(cell, "x", GPUPOOL_FIELD_SCALAR, dtype, &(type){value}, sizeof(type)))

static bool reads_as_int(const gpupool_cell *cell, int64_t expected)
{
    int64_t value;
    gpupool_status status = gpupool_field_get_int(cell, "x", &value);

    assert_true(status == GPUPOOL_OK ? value == expected : status == GPUPOOL_E_INVALID);
    return status == GPUPOOL_OK;
}

static bool reads_as_float(const gpupool_cell *cell, double expected)
{
    double value;
    gpupool_status status = gpupool_field_get_float(cell, "x", &value);

    assert_true(status == GPUPOOL_OK ? value == expected : status == GPUPOOL_E_INVALID);
    return status == GPUPOOL_OK;
}

TEST_ON(ON_HOST, a_value_is_converted_only_if_nothing_is_lost)
{
    gpupool_cell cell = acquire(open_producer(start_pool(), 1, NULL));
    const char *text;

    set_scalar(&cell, GPUPOOL_DTYPE_BOOL, bool, true);
    assert_true(reads_as_int(&cell, 1));
    set_scalar(&cell, GPUPOOL_DTYPE_I8, int8_t, -3);
    assert_true(reads_as_int(&cell, -3) && reads_as_float(&cell, -3));
    set_scalar(&cell, GPUPOOL_DTYPE_I16, int16_t, INT16_MIN);
    assert_true(reads_as_int(&cell, INT16_MIN));
    set_scalar(&cell, GPUPOOL_DTYPE_U32, uint32_t, UINT32_MAX);
    assert_true(reads_as_int(&cell, UINT32_MAX));
    set_scalar(&cell, GPUPOOL_DTYPE_U64, uint64_t, UINT64_MAX);
    assert_false(reads_as_int(&cell, 0) || reads_as_float(&cell, 0));
    assert_ok(gpupool_field_set_int(&cell, "x", INT64_MAX));
    assert_true(reads_as_int(&cell, INT64_MAX) && !reads_as_float(&cell, 0));
    assert_ok(gpupool_field_set_int(&cell, "x", INT64_MIN));
    assert_true(reads_as_int(&cell, INT64_MIN) && reads_as_float(&cell, -0x1p63));
    set_scalar(&cell, GPUPOOL_DTYPE_F32, float, 0.25F);
    assert_true(reads_as_float(&cell, 0.25) && !reads_as_int(&cell, 0));
    assert_ok(gpupool_field_set_float(&cell, "x", 0.1));
    assert_true(reads_as_float(&cell, 0.1));
    assert_status(gpupool_field_get_text(&cell, "x", &text), GPUPOOL_E_INVALID);
    assert_error_mentions("field 'x' is a scalar");

    assert_ok(gpupool_field_set_value(&cell, "x", GPUPOOL_FIELD_TEXT, 0, "a\0b", 3));
    assert_status(gpupool_field_get_text(&cell, "x", &text), GPUPOOL_E_INVALID);
    assert_memory_equal(field_named(&cell, "x").data, "a\0b", 4);
    assert_int_equal(gpupool_field_count(&cell), 1);
}

TEST_ON(ON_HOST, a_value_may_be_replaced_by_a_part_of_itself)
{
    gpupool_cell cell = acquire(open_producer(start_pool(), 1, NULL));
    gpupool_field field;

    assert_ok(gpupool_field_set_text(&cell, "path", "/videos/a.mp4"));
    assert_ok(gpupool_field_set_text(&cell, "other", "stays"));
    field = field_named(&cell, "path");
    assert_ok(gpupool_field_set_text(&cell, field.name, (char *)field.data + 8));
    assert_ok(gpupool_field_at(&cell, 1, &field));
    assert_string_equal(field.name, "path");
    assert_string_equal(field.data, "a.mp4");
    assert_string_equal(field_named(&cell, "other").data, "stays");
}

/* ---- Refusals ---- */

#define assert_refused(call, status, words)                                                                            \
    do {                                                                                                               \
        assert_status(call, status);                                                                                   \
        assert_error_mentions(words);                                                                                  \
    } while (0)

static char large[GPUPOOL_RECORD_ROOM];

static gpupool_status set_large(gpupool_cell *cell, const char *name, size_t size)
{
    return gpupool_field_set_value(cell, name, GPUPOOL_FIELD_BYTES, 0, large, size);
}

TEST(what_is_refused_changes_nothing)
{
    struct pair pair = open_pair(start_pool(), 1, NULL);
    gpupool_cell cell = acquire(pair.producer), before;
    const uint64_t deep[GPUPOOL_MAX_DIMS + 1] = {0};
    const gpupool_dtype u8 = GPUPOOL_DTYPE_U8;
    const gpupool_status invalid = GPUPOOL_E_INVALID;
    char long_name[GPUPOOL_MAX_NAME + 2] = {0};
    void *data;

    assert_refused(gpupool_cell_set_array(&cell, u8, SHAPE(CELL_SIZE + 1)), invalid, "needs 1001 bytes");
    write_sample(&cell, 5);
    memcpy(&before, &cell, sizeof(cell));
    memset(long_name, 'n', GPUPOOL_MAX_NAME + 1);
    assert_refused(gpupool_field_add_array(&cell, "a", u8, SHAPE(233), &data), invalid, "233 bytes from byte 768");
    assert_refused(gpupool_field_add_array(&cell, "a", u8, SHAPE(UINT64_MAX, 2), &data), invalid, "too large");
    assert_refused(gpupool_field_add_array(&cell, "a", u8, ARRAY_SIZE(deep), deep, &data), invalid, "17 dimensions");
    assert_refused(gpupool_field_add_array(&cell, "a", GPUPOOL_DTYPE_F4, SHAPE(3), &data), invalid, "whole bytes");
    assert_refused(gpupool_field_add_array(&cell, "a", 256 + u8, SHAPE(1), &data), invalid, "no element type");
    assert_refused(gpupool_field_add_array(&cell, "a", u8, 1, NULL, &data), invalid, "NULL");
    assert_refused(gpupool_field_add_array(&cell, "id", u8, SHAPE(1), &data), GPUPOOL_E_EXISTS, "'id'");
    assert_refused(gpupool_field_set_int(&cell, "image", 1), GPUPOOL_E_EXISTS, "'image'");
    assert_refused(gpupool_field_set_int(&cell, "", 1), invalid, "1 to 255 bytes");
    assert_refused(gpupool_field_set_int(&cell, long_name, 1), invalid, "1 to 255 bytes");
    assert_refused(gpupool_field_set_int(&cell, "\xff", 1), invalid, "\\xff");
    assert_refused(gpupool_field_set_int(&cell, NULL, 1), invalid, "NULL");
    assert_refused(gpupool_field_set_text(&cell, "id", NULL), invalid, "NULL");
    assert_refused(gpupool_field_set_value(&cell, "id", GPUPOOL_FIELD_ARRAY, u8, "", 1), invalid, "no kind of value");
    assert_refused(gpupool_field_set_value(&cell, "id", GPUPOOL_FIELD_SCALAR, u8, "a", 2), invalid, "2 bytes");
    assert_refused(gpupool_field_set_value(&cell, "id", GPUPOOL_FIELD_NONE, u8, "", 1), invalid, "none");
    assert_refused(set_large(&cell, "id", sizeof(large)), GPUPOOL_E_LIMIT, "1 MiB");
    assert_refused(set_large(&cell, "id", SIZE_MAX - 8), GPUPOOL_E_LIMIT, "1 MiB");
    assert_refused(gpupool_cell_set_meta(&cell, large, GPUPOOL_MAX_USER_META + 1), GPUPOOL_E_LIMIT, "limit is 120");
    assert_memory_equal(&cell, &before, sizeof(cell));

    gpupool_cell received = pass(&pair, &cell);
    assert_refused(gpupool_field_set_int(&cell, "id", 1), invalid, "has been sent");
    assert_refused(gpupool_field_set_int(&received, "id", 1), invalid, "read-only");
    assert_sample(&received, 5);
    assert_ok(gpupool_release(pair.consumer, &received));
    assert_refused(gpupool_field_at(&received, 0, &(gpupool_field){0}), invalid, "released");
    assert_ok(gpupool_producer_cell(pair.producer, 0, &cell));
    assert_refused(gpupool_field_set_int(&cell, "id", 1), invalid, "not acquired");
}

TEST_ON(ON_HOST, a_record_holds_the_most_fields_with_the_longest_names)
{
    struct pair pair = open_pair(start_pool(), 1, NULL);
    gpupool_cell cell = acquire(pair.producer);
    char name[GPUPOOL_MAX_NAME + 1];
    int64_t value;

    for (unsigned i = 0; i < GPUPOOL_MAX_FIELDS; i++) {
        snprintf(name, sizeof(name), "%0*u", GPUPOOL_MAX_NAME, i);
        assert_ok(gpupool_field_set_int(&cell, name, i));
    }
    assert_refused(gpupool_field_set_int(&cell, "more", 1), GPUPOOL_E_LIMIT, "256 fields");
    assert_ok(gpupool_field_set_int(&cell, name, -1));
    cell = pass(&pair, &cell);
    assert_int_equal(gpupool_field_count(&cell), GPUPOOL_MAX_FIELDS);
    assert_ok(gpupool_field_get_int(&cell, name, &value));
    assert_int_equal(value, -1);
    assert_status(gpupool_field_get_int(&cell, "more", &value), GPUPOOL_E_NOT_FOUND);
}

TEST_ON(ON_HOST, full_records_of_neighbouring_cells_do_not_meet)
{
    const unsigned counts[] = {2, 65, GPUPOOL_MAX_CELLS};
    gpupool *pool = start_pool();

    for (size_t i = 0; i < ARRAY_SIZE(counts); i++) {
        gpupool_producer *producer = open_producer(pool, counts[i], NULL);
        size_t most = record_room(counts[i]) - sizeof(struct field_entry) - 8 - 1;
        gpupool_cell last[2];

        for (unsigned index = 0; index < counts[i]; index++)
            last[index % 2] = acquire(producer);
        for (int n = 0; n < 2; n++) {
            memset(large, 1 + n, sizeof(large));
            assert_status(set_large(&last[n], "all", most + 1), GPUPOOL_E_LIMIT);
            assert_ok(set_large(&last[n], "all", most));
        }
        for (int n = 0; n < 2; n++)
            assert_true(device_is_filled(DEVICE_HOST, field_named(&last[n], "all").data, 1 + n, most));
        gpupool_producer_close(producer);
    }
}

/* ---- Where the values lie ---- */

ROLE(producer_of_two_jobs)
{
    gpupool_producer *producer = open_producer(test_connect(NULL), 2, QUEUE);

    send_sample(producer, 1);
    send_sample(producer, 2);
    child_signal(parent);
    child_linger();
}

TEST_ON(ON_HOST | ON_VMM, a_record_outlives_its_producer_a_requeue_and_the_daemon)
{
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});

    child_kill(start_stuck("producer_of_two_jobs"));
    daemon_restart(daemon, SIGKILL);
    gpupool_consumer *consumer = open_consumer(test_connect(NULL), NULL);
    gpupool_cell cell = take(consumer);
    daemon_restart(daemon, SIGTERM);
    assert_sample(&cell, 1);
    assert_ok(gpupool_requeue(consumer, &cell));
    consume_sample(consumer, 1);
    consume_sample(consumer, 2);
}

TEST(a_latest_consumer_gets_the_fields_of_the_newest_cell)
{
    struct pair pair = open_pair(start_pool(), 2, OPTIONS(.latest = 1));

    for (unsigned char id = 1; id <= 5; id++)
        send_sample(pair.producer, id);
    consume_sample(pair.consumer, 5);
}

static uint64_t bytes_backed(int fd)
{
    struct stat file;

    MUST(fstat(fd, &file) == 0);
    return (uint64_t)file.st_blocks * 512;
}

static bool files_are_sparse(void)
{
    int fd = memfd_create("probe", MFD_CLOEXEC);

    MUST(ftruncate(fd, 4 * MIB) == 0 && write(fd, "x", 1) == 1);
    bool are_sparse = bytes_backed(fd) == (uint64_t)getpagesize();
    close(fd);
    return are_sparse;
}

TEST_ON(ON_HOST, only_what_is_written_takes_memory)
{
    if (!files_are_sparse())
        skip_because("this system does not count shared memory by the page");
    struct daemon *daemon = daemon_start(&(struct daemon_options){.managed = true});
    struct pair pair = open_pair(test_connect(NULL), 64, NULL);
    int hub = stored_with_annex(daemon, sizeof(struct hub), sizeof(struct hub_annex));
    int board = stored_with_annex(daemon, board_size(64), board_annex_size(64));
    uint64_t page = (uint64_t)getpagesize(), at_rest = round_up(board_size(64), page);

    for (unsigned char value = 0; value < 64; value++) {
        send_value(pair.producer, value);
        consume_value(pair.consumer, value);
    }
    assert_int_equal(bytes_backed(hub), round_up(sizeof(struct hub), page));
    assert_int_equal(bytes_backed(board), at_rest);
    for (unsigned char id = 0; id < 128; id++) {
        send_sample(pair.producer, id);
        consume_sample(pair.consumer, id);
    }
    assert_int_equal(bytes_backed(board), at_rest + 64 * page);
}

/* ---- Stray writes ---- */

enum {
    STRAY_CELLS = 2,
    STRAY_WORDS = 28 /* as many as a sample's entries take */
};

/* Where a party has the annex mapped, which the name of a sample's first field gives away. */
static char *annex_of(const gpupool_cell *sample)
{
    const char *entry = field_named(sample, "image").name - 3 * sizeof(uint64_t) - sizeof(struct field_entry);

    return (char *)entry - sample->index * record_room(STRAY_CELLS);
}

/* It writes through a mapping of its own, as another process would. */
struct vandal {
    char *annex;
    uint64_t random;
    atomic_bool is_stopping;
};

static void write_a_stray_word(struct vandal *vandal)
{
    struct board board = board_at(vandal->annex - annex_offset(board_size(STRAY_CELLS)), STRAY_CELLS, false);
    uint64_t *random = &vandal->random;
    unsigned index = next_random(random) % STRAY_CELLS, at = next_random(random) % (STRAY_WORDS + 3);
    _Atomic uint64_t *entries = (_Atomic uint64_t *)(vandal->annex + index * record_room(STRAY_CELLS));
    _Atomic uint64_t *word = at < STRAY_WORDS ? &entries[at] : &board.cells[index].record;
    uint64_t junk = next_random(random);

    switch (next_random(random) % 4) {
    case 0:
        *word = junk % 2 ? UINT64_MAX - junk / 2 % 64 : junk / 2 % 2048;
        break;
    case 1:
        *word = junk << 32 | next_random(random);
        break;
    default:
        *word ^= UINT64_C(1) << junk % 64;
    }
}

static void *write_stray_words(void *arg)
{
    struct vandal *vandal = arg;

    while (!vandal->is_stopping)
        write_a_stray_word(vandal);
    return NULL;
}

static bool lies_in(const void *inner, size_t inner_size, const void *outer, size_t outer_size)
{
    size_t offset = (uintptr_t)inner - (uintptr_t)outer;

    return offset <= outer_size && inner_size <= outer_size - offset;
}

/* A sanitizer does not know the bounds within a mapping, so this checks them. */
static void assert_in_bounds(const gpupool_field *field, const gpupool_cell *cell, const char *annex)
{
    size_t room = record_room(STRAY_CELLS);
    const char *part = annex + cell->index * room;
    uint64_t bits = gpupool_dtype_bits(field->dtype);

    assert_true(lies_in(field->name, 1, part, room) && field->ndim <= GPUPOOL_MAX_DIMS && bits > 0);
    for (unsigned i = 0; i < field->ndim; i++)
        bits *= field->shape[i];
    assert_true(field->kind > GPUPOOL_FIELD_SCALAR || bits == field->size * 8);
    if (field->kind == GPUPOOL_FIELD_ARRAY)
        assert_true(lies_in(field->data, field->size, cell->data, cell->size));
    else
        assert_true(lies_in(field->data, field->size, part, room - 1) && (uintptr_t)field->data % 8 == 0);
}

static bool makes_sense(gpupool_status status)
{
    assert_true(status == GPUPOOL_OK || status == GPUPOOL_E_PROTOCOL || status == GPUPOOL_E_NOT_FOUND ||
                status == GPUPOOL_E_INVALID || status == GPUPOOL_E_EXISTS);
    return status == GPUPOOL_OK;
}

/* Returns how many of its fields were refused. */
static unsigned read_garbled(const gpupool_cell *cell, const char *annex, bool is_changing)
{
    unsigned count = gpupool_field_count(cell), refused = 0;
    gpupool_field field;

    assert_true(count <= GPUPOOL_MAX_FIELDS);
    for (unsigned i = 0; i < min_u64(count, 6); i++) {
        if (!makes_sense(gpupool_field_at(cell, i, &field))) {
            refused++;
            continue;
        }
        assert_in_bounds(&field, cell, annex);
        if (field.kind != GPUPOOL_FIELD_ARRAY && !is_changing)
            assert_int_equal(((char *)field.data)[field.size], '\0');
    }
    if (makes_sense(gpupool_cell_get_array(cell, &field)))
        assert_true(lies_in(field.data, field.size, cell->data, cell->size));
    makes_sense(gpupool_field_get_text(cell, "größe", &(const char *){NULL}));
    makes_sense(gpupool_field_get_float(cell, "id", &(double){0}));
    makes_sense(gpupool_field_find(cell, "missing", &field));
    return refused;
}

static void write_while_garbled(gpupool_cell *cell)
{
    void *data;

    for (int i = 0; i < 3; i++) {
        makes_sense(gpupool_field_set_text(cell, "größe", "café"));
        if (makes_sense(gpupool_field_add_array(cell, &"abc"[i], GPUPOOL_DTYPE_U8, SHAPE(200), &data)))
            assert_true(lies_in(data, 200, cell->data, cell->capacity));
    }
}

TEST_ON(ON_HOST, stray_writes_to_a_record_cause_errors_and_nothing_worse)
{
    struct pair pair = open_pair(start_pool(), STRAY_CELLS, NULL);
    gpupool_consumer *onlooker = open_consumer(pair.pool, OPTIONS(.latest = 1));
    unsigned refused = 0, rounds = test_rounds(20000);
    pthread_t thread;

    send_sample(pair.producer, 0);
    gpupool_cell cell = take(pair.consumer), seen = take(onlooker);
    struct vandal vandal = {.annex = annex_of(&seen), .random = 15};
    const char *annex = annex_of(&cell);
    assert_ok(gpupool_release(onlooker, &seen));
    assert_ok(gpupool_release(pair.consumer, &cell));

    for (unsigned round = 0; round < rounds; round++) {
        cell = acquire(pair.producer);
        write_sample(&cell, (unsigned char)(round % 200));
        assert_ok(gpupool_send(pair.producer, &cell));
        for (unsigned words = 1 + round % 4; words > 0; words--)
            write_a_stray_word(&vandal);
        cell = take(pair.consumer);
        refused += read_garbled(&cell, annex, false) > 0;
        assert_ok(gpupool_release(pair.consumer, &cell));
    }
    assert_in_range(refused, rounds / 4, rounds - rounds / 10);

    assert_int_equal(pthread_create(&thread, NULL, write_stray_words, &vandal), 0);
    for (unsigned round = 0; round < rounds; round++) {
        cell = acquire(pair.producer);
        write_while_garbled(&cell);
        cell = pass(&pair, &cell);
        read_garbled(&cell, annex, true);
        assert_ok(gpupool_release(pair.consumer, &cell));
    }
    vandal.is_stopping = true;
    pthread_join(thread, NULL);
    send_sample(pair.producer, 7);
    consume_sample(pair.consumer, 7);
}
