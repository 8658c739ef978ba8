/*
 * A board is the shared memory of one producer: a log of what it has sent, and a header for each of its cells.
 *
 * All that matters about a cell is in one atomic word: which send it belongs to, and which consumers hold it or are
 * owed it. Sending, taking, releasing and reclaiming each change that word in one step, so a party that is killed
 * leaves nothing half done but its own bits, which the daemon clears. The log only tells consumers which word to look
 * at next. A queue's cell can also go back to waiting: see channel_requeue.h.
 *
 * Any party can write to all of the board, so whatever is read from it is checked, and its geometry is kept outside.
 * docs/contributing/channels.md explains the protocol, and tests/model checks it.
 */
#pragma once

#include <string.h>

#include "proto/channel_hub.h"

/* Positions are sequence numbers plus this, so that every stream crosses their wrap-around early on. */
#define BOARD_FIRST_POSITION (UINT64_C(0) - 1000)

#define BOARD_MAX_BYTES (UINT64_C(1) << 46) /* of all of a producer's cells */

/* No small numbers, so that a stray write is not mistaken for one of them. */
enum board_stage {
    BOARD_OPENING = 0x4e45504f, /* if the producer leaves now, it is as if it had never joined */
    BOARD_RUNNING = 0x4e4e5552,
    BOARD_FINISHED = 0x454e4f44,
};

struct board_head {
    /* Bits 0-31: the ports of the consumers that hold the producer back. Bits 32-63: those of the `latest` ones. */
    alignas(SHARED_LINE) _Atomic uint64_t members;
    _Atomic uint32_t stage;
    _Atomic uint32_t aborted;      /* no stage of its own, since to the daemon it is a producer that did not finish */
    _Atomic uint64_t requeue_news; /* grows whenever a cell may have gone back to the queue */
    _Atomic uint64_t requeued;     /* these three are only for reports */
    _Atomic uint64_t last_dropped; /* a sequence number */
    _Atomic uint64_t drops_logged;
    alignas(SHARED_LINE) _Atomic uint32_t sleeper; /* a futex: the flags below, which whoever has news clears */
    alignas(SHARED_LINE) _Atomic uint64_t sent;
    alignas(SHARED_LINE) _Atomic uint64_t joined_at[GPUPOOL_MAX_CONSUMERS]; /* `sent`, when each port was taken */
};

enum {
    SLEEPER_WAITS = 1,   /* the producer, in a call */
    SLEEPER_WATCHES = 2, /* the thread behind its descriptor */
};

/* Metadata travels without its trailing zeros, so up to 32 bytes of it share the state's cache line. */
struct board_cell {
    alignas(SHARED_LINE) _Atomic uint64_t state;
    _Atomic uint64_t size;
    _Atomic uint64_t meta_words;
    uint64_t meta[GPUPOOL_CELL_META_SIZE / sizeof(uint64_t)];

    /* These are seldom written, so their cache line stays with every reader. The first two are for a queue. */
    alignas(SHARED_LINE / 2) _Atomic uint64_t history;
    _Atomic uint64_t old_sequence; /* see board_note_age() */
    _Atomic uint64_t record;       /* see record_word() */
};

/* One process's way to a board. In memory, the head is followed by the cells' headers and then by the log. */
struct board {
    struct board_head *head;
    struct board_cell *cells;
    _Atomic uint64_t *log; /* a ring with room for every cell */
    uint32_t log_mask;
    uint32_t n_cells;
    bool queue;

    const char *data; /* the cells themselves, if the CPU can reach them: only ever prefetched */
    uint64_t stride;
};

enum {
    BOARD_LOOKAHEAD = 16
};

/* One consumer's progress through a board. */
struct board_reader {
    _Atomic uint64_t next; /* the first sequence number not yet looked at; atomic only so that others may peek */
    unsigned port;
    bool latest;
    bool owed;             /* it has had a cell by broadcast, so every later one is for it too */
    uint64_t requeue_news; /* the board's, when this reader last found no requeued cell */

    /* A copy of the log from `first_known` on, so that a reader that is behind leaves its cache lines to the writer. */
    uint64_t first_known;
    unsigned n_known;
    uint16_t known[BOARD_LOOKAHEAD];
};

enum board_result {
    BOARD_OK,
    BOARD_NONE,
    BOARD_DAMAGED,
};

/* Between one cell's data and the next. `cell_size` is at most BOARD_MAX_BYTES. */
static inline uint64_t cell_stride(uint64_t cell_size)
{
    return round_up(cell_size, GPUPOOL_CELL_ALIGNMENT);
}

/* Without the instruction's name, compilers for x86 fetch the line for reading, and the write then misses again. */
static inline void prefetch_to_write(const void *address)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*(const char *)address));
#else
    __builtin_prefetch(address, 1);
#endif
}

/* In pieces, which compilers turn into vector stores; for the whole they choose a slower string instruction. */
static inline void meta_clear(unsigned char *meta)
{
    for (size_t at = 0; at < GPUPOOL_CELL_META_SIZE; at += 64) {
        memset(meta + at, 0, 64);
        atomic_signal_fence(memory_order_seq_cst);
    }
}

/* Whether a producer may have such cells, and they fit in so many bytes. */
bool cells_fit(uint64_t cell_size, uint64_t n_cells, uint64_t bytes);

size_t board_size(unsigned n_cells);

/* `memory` has board_size() bytes. A new board is all zero but for its stage. */
struct board board_at(void *memory, unsigned n_cells, bool queue);

static inline uint32_t board_holding_members(uint64_t members)
{
    return (uint32_t)members;
}

static inline uint32_t board_latest_members(uint64_t members)
{
    return (uint32_t)(members >> 32);
}

/* ---- The producer. One thread at a time publishes, and one reclaims. ---- */

/* Writes the size and the metadata of a cell that the producer has to itself. */
void board_describe(const struct board *board, unsigned index, uint64_t size, const unsigned char *meta);

static inline uint64_t board_record(const struct board *board, unsigned index)
{
    return atomic_load_explicit(&board->cells[index].record, memory_order_relaxed);
}

static inline void board_set_record(const struct board *board, unsigned index, uint64_t word)
{
    if (board_record(board, index) != word)
        atomic_store_explicit(&board->cells[index].record, word, memory_order_relaxed);
}

/* `sequence` is the number of cells published before. Follow it with hub_wake(). */
void board_publish(const struct board *board, unsigned index, uint64_t sequence);

/* Consumers poll the log, so its cache line is always with them. This starts to fetch it a moment before the publish.
 */
static inline void board_prepare_log(const struct board *board, uint64_t sequence)
{
    prefetch_to_write((const void *)&board->log[sequence & board->log_mask]);
}

/* Starts to fetch the cache lines that reclaiming and filling the cell will write. */
void board_prepare(const struct board *board, unsigned index);

/* Takes back a published cell, if nobody holds it, is owed it or is still to take it. */
enum board_result board_reclaim(const struct board *board, unsigned index, uint64_t sequence);

/* ---- A consumer ---- */

void board_reader_init(struct board_reader *reader, const struct board *board, unsigned port, bool latest);

struct board_taken {
    unsigned index;
    uint64_t sequence;
    uint64_t missed;
    unsigned deliveries;
};

/* Whether the log has an entry that the reader has not looked at. If so, it starts to fetch that cell. */
bool board_peek(const struct board *board, struct board_reader *reader);

/* Takes the reader's next cell. */
enum board_result board_take(const struct board *board, struct board_reader *reader, struct board_taken *out);

/* Fills in the size and the metadata of a cell that is held. False, and nothing is written, if they make no sense. */
bool board_read(const struct board *board, unsigned index, uint64_t capacity, gpupool_cell *out);

/* Gives a cell back and wakes the producer; on any thread. False if the board did not show it as held. */
bool board_release(const struct board *board, unsigned port, unsigned index, uint64_t sequence);

/* Gives a cell back unseen, if it is the port's. */
void board_forgo(const struct board *board, unsigned port, unsigned index);

/* Whether the log shows what has been sent. It also orders a sleeper's flag before its last look at the log. */
bool board_is_sound(const struct board *board, const struct board_reader *reader);

/* ---- Joining and leaving. These are wait-free, so that no peer can hold up the daemon. ---- */

void board_admit(const struct board *board, unsigned port, bool latest);

/* The port is owed no further cell. It keeps those it has. */
void board_exclude(const struct board *board, unsigned port);

/*
 * Excludes a consumer that reads no more, takes its cells from it, and wakes the producer. If it has `failed`, the
 * cells of a queue are requeued. On a queue, wake the consumers next.
 */
void board_dismiss(const struct board *board, unsigned port, bool failed);

/* Completes the send in which a producer was killed. */
void board_mend(const struct board *board);

void board_wake_producer(const struct board *board);

/* ---- Looking on ---- */

struct board_census {
    unsigned in_flight;
    unsigned waiting; /* in a queue, for a consumer to take them */
    uint32_t holders; /* a bit for each port that has any */
    unsigned held[GPUPOOL_MAX_CONSUMERS];
};

void board_count(const struct board *board, struct board_census *out);

/* Whether the reader could still take a cell from a producer that has left. In a queue, a held one may come back. */
bool board_has_more(const struct board *board, const struct board_reader *reader);
