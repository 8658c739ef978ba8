#include "proto/channel_board.h"

#include "proto/channel_requeue.h"
#include "proto/channel_state.h"

_Static_assert(sizeof(struct board_head) == 640 && sizeof(struct board_cell) == 384,
               "the board's layout is shared with other releases");

/* A log entry: 0 until first written, and then ENTRY_WRITTEN, the low 51 bits of the position, and the cell's index. */
#define ENTRY_INDEX UINT64_C(0xfff)
#define ENTRY_WRITTEN (UINT64_C(1) << 12)
#define ENTRY_POSITION_SHIFT 13

_Static_assert(GPUPOOL_MAX_CELLS == ENTRY_INDEX + 1 && GPUPOOL_MAX_CONSUMERS == 32,
               "the limits are those of the words");

enum {
    META_WORDS = GPUPOOL_CELL_META_SIZE / sizeof(uint64_t),
    META_STEP = 4, /* words */
};

static uint64_t entry_for(uint64_t sequence)
{
    return (BOARD_FIRST_POSITION + sequence) << ENTRY_POSITION_SHIFT | ENTRY_WRITTEN;
}

static _Atomic uint64_t *log_slot(const struct board *board, uint64_t sequence)
{
    return &board->log[sequence & board->log_mask];
}

/* Says how far the entry in the place of `sequence` is ahead of it: below 0 if that has not been sent yet. */
static int64_t log_read(const struct board *board, uint64_t sequence, unsigned *index)
{
    uint64_t entry = atomic_load_explicit(log_slot(board, sequence), memory_order_acquire);

    *index = entry & ENTRY_INDEX;
    if (!(entry & ENTRY_WRITTEN))
        return -1;
    return (int64_t)((entry & ~ENTRY_INDEX) - entry_for(sequence)) / (1 << ENTRY_POSITION_SHIFT);
}

static uint32_t log_length(unsigned n_cells)
{
    uint32_t length = 1;

    while (length < n_cells)
        length *= 2;
    return length;
}

bool cells_fit(uint64_t cell_size, uint64_t n_cells, uint64_t bytes)
{
    return cell_size > 0 && cell_size <= BOARD_MAX_BYTES && n_cells > 0 && n_cells <= GPUPOOL_MAX_CELLS &&
           cell_stride(cell_size) * n_cells <= bytes;
}

size_t board_size(unsigned n_cells)
{
    return sizeof(struct board_head) + n_cells * sizeof(struct board_cell) + log_length(n_cells) * sizeof(uint64_t);
}

struct board board_at(void *memory, unsigned n_cells, bool queue)
{
    struct board board = {.head = memory, .log_mask = log_length(n_cells) - 1, .n_cells = n_cells, .queue = queue};

    board.cells = (struct board_cell *)(board.head + 1);
    board.log = (_Atomic uint64_t *)(board.cells + n_cells);
    return board;
}

/* ---- The producer ---- */

static uint64_t meta_word(const unsigned char *meta, size_t i)
{
    uint64_t word;

    memcpy(&word, meta + i * sizeof(word), sizeof(word));
    return word;
}

/* Written so that compilers use vectors for it. */
static bool are_zero(const unsigned char *meta, size_t first, size_t end)
{
    uint64_t bits = 0;

#pragma GCC unroll 32
    for (size_t i = first; i < end; i++)
        bits |= meta_word(meta, i);
    return bits == 0;
}

void board_describe(const struct board *board, unsigned index, uint64_t size, const unsigned char *meta)
{
    struct board_cell *cell = &board->cells[index];
    size_t words = are_zero(meta, META_STEP, META_WORDS) ? META_STEP : META_WORDS;

    while (words > 0 && are_zero(meta, words - META_STEP, words))
        words -= META_STEP;
    for (size_t i = 0; i < words; i += META_STEP)
        memcpy(&cell->meta[i], meta + i * sizeof(uint64_t), META_STEP * sizeof(uint64_t));
    atomic_store_explicit(&cell->meta_words, words, memory_order_relaxed);
    atomic_store_explicit(&cell->size, size, memory_order_relaxed);
}

static void log_append(const struct board *board, unsigned index, uint64_t sequence)
{
    atomic_store_explicit(log_slot(board, sequence), entry_for(sequence) | index, memory_order_release);
    atomic_store(&board->head->sent, sequence + 1);
}

void board_publish(const struct board *board, unsigned index, uint64_t sequence)
{
    _Atomic uint64_t *state = &board->cells[index].state;

    if (board->queue) {
        atomic_store_explicit(state, state_sent(sequence) | STATE_WAITING, memory_order_release);
    } else {
        uint64_t owed = board_holding_members(atomic_load(&board->head->members));
        atomic_store(state, state_sent(sequence) | owed);

        /* Whoever was dismissed just now may have been looked for here too early. */
        uint64_t gone = owed & ~atomic_load(&board->head->members);
        if (gone)
            atomic_fetch_and(state, ~gone);
    }
    log_append(board, index, sequence);
}

void board_prepare(const struct board *board, unsigned index)
{
    prefetch_to_write(&board->cells[index]);
    if (board->data)
        prefetch_to_write(board->data + index * board->stride);
}

enum board_result board_reclaim(const struct board *board, unsigned index, uint64_t sequence)
{
    _Atomic uint64_t *word = &board->cells[index].state;
    uint64_t state = atomic_load(word);

    /* An exchange, since a `latest` consumer may still take a cell that nobody is owed. */
    if (state == state_sent(sequence) && atomic_compare_exchange_strong(word, &state, 0))
        return BOARD_OK;
    return state_is_of(state, sequence) ? BOARD_NONE : BOARD_DAMAGED;
}

/* ---- A consumer ---- */

void board_reader_init(struct board_reader *reader, const struct board *board, unsigned port, bool latest)
{
    atomic_store(&reader->next, board->queue ? 0 : atomic_load(&board->head->joined_at[port]));
    reader->port = port;
    reader->latest = latest;
    reader->owed = false;
    reader->requeue_news = 0;
    reader->first_known = reader->n_known = 0;
}

static bool is_held(uint64_t state, unsigned port, uint64_t sequence)
{
    return state_is_of(state, sequence) && (state & port_bit(port));
}

/* Like log_read(), and fetches the cells that are there all at once. In a queue, the later ones may be others'. */
static int64_t log_read_ahead(const struct board *board, struct board_reader *reader, uint64_t sequence,
                              unsigned *index)
{
    if (sequence - reader->first_known < reader->n_known) {
        *index = reader->known[sequence - reader->first_known];
        return 0;
    }
    int64_t ahead = log_read(board, sequence, index);
    if (ahead != 0)
        return ahead;

    reader->first_known = sequence;
    reader->n_known = 0;
    for (unsigned next = *index; next < board->n_cells;) {
        prefetch_to_write(&board->cells[next]);
        if (board->data)
            __builtin_prefetch(board->data + next * board->stride);
        reader->known[reader->n_known++] = (uint16_t)next;
        if (board->queue || reader->n_known == BOARD_LOOKAHEAD ||
            log_read(board, sequence + reader->n_known, &next) != 0)
            break;
    }
    return 0;
}

bool board_peek(const struct board *board, struct board_reader *reader)
{
    unsigned index;

    return log_read_ahead(board, reader, atomic_load_explicit(&reader->next, memory_order_relaxed), &index) >= 0;
}

static enum board_result take_in_order(const struct board *board, struct board_reader *reader, uint64_t *sequence,
                                       unsigned *index)
{
    for (;; ++*sequence) {
        int64_t ahead = log_read_ahead(board, reader, *sequence, index);

        if (ahead < 0)
            return BOARD_NONE;
        if (*index >= board->n_cells)
            return BOARD_DAMAGED;
        if (ahead > 0) {
            /* The log has room for every cell, so whatever it has lost was not for this reader. */
            if (reader->owed || (ahead & board->log_mask) || *sequence + ahead > atomic_load(&board->head->sent))
                return BOARD_DAMAGED;
            *sequence += ahead - board->log_mask - 1;
        } else if (board->queue) {
            if (state_claim(board, reader->port, *index, *sequence))
                return BOARD_OK;
        } else if (is_held(atomic_load(&board->cells[*index].state), reader->port, *sequence)) {
            reader->owed = true;
            return BOARD_OK;
        } else if (reader->owed) {
            return BOARD_DAMAGED;
        }
    }
}

static enum board_result take_newest(const struct board *board, unsigned port, uint64_t *sequence, unsigned *index)
{
    uint64_t tried = *sequence;

    for (uint64_t sent; (sent = atomic_load(&board->head->sent)) > tried; tried = sent) {
        int64_t ahead = log_read(board, sent - 1, index);

        if (ahead < 0 || *index >= board->n_cells)
            return BOARD_DAMAGED;
        if (ahead == 0 && state_claim(board, port, *index, sent - 1)) {
            *sequence = sent - 1;
            return BOARD_OK;
        }
    }
    return BOARD_NONE;
}

enum board_result board_take(const struct board *board, struct board_reader *reader, struct board_taken *out)
{
    uint64_t first = atomic_load_explicit(&reader->next, memory_order_relaxed);

    if (board->queue && board_has_requeue_news(board, reader) && board_take_requeued(board, reader, out))
        return BOARD_OK;
    out->sequence = first;
    enum board_result result = reader->latest ? take_newest(board, reader->port, &out->sequence, &out->index)
                                              : take_in_order(board, reader, &out->sequence, &out->index);
    atomic_store_explicit(&reader->next, out->sequence + (result == BOARD_OK), memory_order_release);
    out->missed = reader->latest ? out->sequence - first : 0;
    out->deliveries =
        board->queue && result == BOARD_OK ? board_begin_delivery(board, reader->port, out->index, out->sequence) : 0;
    return result;
}

bool board_read(const struct board *board, unsigned index, uint64_t capacity, gpupool_cell *out)
{
    const struct board_cell *cell = &board->cells[index];
    uint64_t size = atomic_load_explicit(&cell->size, memory_order_relaxed);
    uint64_t words = atomic_load_explicit(&cell->meta_words, memory_order_relaxed);

    if (size > capacity || words > META_WORDS || words % META_STEP != 0)
        return false;
    out->size = size;
    meta_clear(out->meta);
    for (size_t i = 0; i < words; i += META_STEP)
        memcpy(out->meta + i * sizeof(uint64_t), &cell->meta[i], META_STEP * sizeof(uint64_t));
    return true;
}

bool board_release(const struct board *board, unsigned port, unsigned index, uint64_t sequence)
{
    uint64_t state = atomic_fetch_and(&board->cells[index].state, ~port_bit(port));

    wake_sleepers(&board->head->sleeper);
    return is_held(state, port, sequence);
}

void board_forgo(const struct board *board, unsigned port, unsigned index)
{
    if (atomic_load(&board->cells[index].state) & port_bit(port))
        atomic_fetch_and(&board->cells[index].state, ~port_bit(port));
}

bool board_is_sound(const struct board *board, const struct board_reader *reader)
{
    uint64_t next = atomic_load_explicit(&reader->next, memory_order_relaxed);
    uint64_t sent = atomic_load(&board->head->sent);
    uint32_t stage = atomic_load(&board->head->stage);
    unsigned index;

    if (stage != BOARD_OPENING && stage != BOARD_RUNNING && stage != BOARD_FINISHED)
        return false;
    /* An entry is written before it is counted, so a reader can be one ahead. */
    return sent > next ? log_read(board, next, &index) >= 0 : next - sent <= 1;
}

/* ---- Joining and leaving ---- */

void board_admit(const struct board *board, unsigned port, bool latest)
{
    atomic_store(&board->head->joined_at[port], atomic_load(&board->head->sent));
    atomic_fetch_or(&board->head->members, port_bit(latest ? 32 + port : port));
    board_wake_producer(board);
}

void board_exclude(const struct board *board, unsigned port)
{
    atomic_fetch_and(&board->head->members, ~(port_bit(port) | port_bit(32 + port)));
}

void board_dismiss(const struct board *board, unsigned port, bool failed)
{
    board_exclude(board, port);
    if (board->queue && failed)
        board_requeue_all(board, port);
    else
        for (unsigned index = 0; index < board->n_cells; index++)
            board_forgo(board, port, index);
    board_wake_producer(board);
}

void board_mend(const struct board *board)
{
    uint64_t sequence = atomic_load(&board->head->sent);

    for (unsigned index = 0; index < board->n_cells; index++)
        if (state_is_of(atomic_load(&board->cells[index].state), sequence))
            log_append(board, index, sequence);
}

void board_wake_producer(const struct board *board)
{
    atomic_store(&board->head->sleeper, 0);
    futex_wake(&board->head->sleeper);
}

/* ---- Looking on ---- */

void board_count(const struct board *board, struct board_census *out)
{
    *out = (struct board_census){0};
    for (unsigned index = 0; index < board->n_cells; index++) {
        uint64_t state = atomic_load(&board->cells[index].state);

        out->in_flight += (state & (STATE_HOLDERS | STATE_WAITING)) != 0;
        out->waiting += (state & STATE_WAITING) != 0;
        out->holders |= (uint32_t)(state & STATE_HOLDERS);
        for_each_port(port, state & STATE_HOLDERS)
            out->held[port]++;
    }
}

bool board_has_more(const struct board *board, const struct board_reader *reader)
{
    uint64_t members = atomic_load(&board->head->members);
    struct board_census census;

    if (reader->latest) {
        uint64_t sent = atomic_load(&board->head->sent);
        unsigned index;

        return (board_latest_members(members) & port_bit(reader->port)) && sent > atomic_load(&reader->next) &&
               log_read(board, sent - 1, &index) == 0 && index < board->n_cells &&
               state_is_of(atomic_load(&board->cells[index].state), sent - 1);
    }
    board_count(board, &census);
    return board->queue ? census.in_flight > 0 : (members & port_bit(reader->port)) && census.held[reader->port] > 0;
}
