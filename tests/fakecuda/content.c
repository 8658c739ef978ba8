#include "tests/fakecuda/content.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/machine.h"

#define CHUNK UINT64_C(65536)
#define MAGIC UINT64_C(0x61647563656b6166)

/* A chunk's state. FILLED has the value in its low byte. */
enum {
    JUNK = 0,
    FILLED = 0x100,
    STORED = 0x200
};

static unsigned char junk[CHUNK];

__attribute__((constructor)) static void make_junk(void)
{
    for (unsigned i = 0; i < CHUNK; i++)
        junk[i] = (unsigned char)(i * 167 % 251 + 1);
}

void *map_untracked(size_t size, int protection, int flags, int fd)
{
    long address = syscall(SYS_mmap, NULL, size, (long)protection, (long)flags, (long)fd, 0L);
    return address == -1 ? NULL : as_pointer((uint64_t)address);
}

static uint64_t header_size(uint64_t size)
{
    return round_up(sizeof(struct content_label) + (size / CHUNK + 1) * sizeof(uint16_t), CHUNK);
}

static uint64_t file_size(uint64_t size)
{
    return header_size(size) + round_up(size, CHUNK);
}

bool content_create(int fd, uint64_t size, uint64_t id, unsigned entry)
{
    struct content_label label = {.magic = MAGIC, .id = id, .entry = entry};
    return ftruncate(fd, (off_t)file_size(size)) == 0 && pwrite(fd, &label, sizeof(label), 0) == sizeof(label);
}

bool content_read_label(int fd, struct content_label *label)
{
    return pread(fd, label, sizeof(*label), 0) == sizeof(*label) && label->magic == MAGIC && label->entry < MAX_BLOCKS;
}

bool content_map(struct content *content, int fd, uint64_t size)
{
    *content = (struct content){.mapped = file_size(size)};
    content->mapping = map_untracked(content->mapped, PROT_READ | PROT_WRITE, MAP_SHARED, fd);
    if (!content->mapping)
        return false;
    (void)madvise(content->mapping, content->mapped, MADV_DONTFORK);
    (void)madvise(content->mapping, content->mapped, MADV_DONTDUMP);
    (void)madvise(content->mapping, content->mapped, MADV_RANDOM);
    content->chunks = (void *)(content->mapping + sizeof(struct content_label));
    content->bytes = content->mapping + header_size(size);
    return true;
}

void content_unmap(struct content *content)
{
    (void)syscall(SYS_munmap, content->mapping, content->mapped);
}

/* TSan would keep shadow memory for every state, and the driver lock orders these accesses anyway. */
__attribute__((no_sanitize("thread"))) static unsigned state_at(const struct content *content, uint64_t offset)
{
    return atomic_load_explicit(&content->chunks[offset / CHUNK], memory_order_acquire);
}

__attribute__((no_sanitize("thread"))) static void set_state(struct content *content, uint64_t offset, unsigned state)
{
    atomic_store_explicit(&content->chunks[offset / CHUNK], (uint16_t)state, memory_order_release);
}

#ifdef __SANITIZE_THREAD__
void __tsan_ignore_thread_begin(void), __tsan_ignore_thread_end(void);
void __tsan_read_range(void *start, long size), __tsan_write_range(void *start, long size);

/*
 * TSan spends far longer on a large copy than the copy does. So it is told only of the sides that the program can
 * reach. The other bytes are touched under the driver lock alone.
 */
static void move(void *to, bool watch_to, const void *from, bool watch_from, size_t size)
{
    if (watch_from)
        __tsan_read_range((void *)from, (long)size);
    if (watch_to)
        __tsan_write_range(to, (long)size);
    __tsan_ignore_thread_begin();
    memmove(to, from, size);
    __tsan_ignore_thread_end();
}
#else
static void move(void *to, bool watch_to, const void *from, bool watch_from, size_t size)
{
    (void)watch_to, (void)watch_from;
    memmove(to, from, size);
}
#endif

void content_open_to_cpu(struct content *content, uint64_t size)
{
    content->is_open_to_cpu = true;
    for (uint64_t offset = 0; offset < size; offset += CHUNK)
        set_state(content, offset, STORED);
}

static uint64_t piece_at(uint64_t offset, uint64_t end)
{
    return smaller(end - offset, CHUNK - offset % CHUNK);
}

/* Under the lock, because another process may be writing to a different part of the same chunk. */
static void store_chunk(struct content *content, uint64_t offset)
{
    if (state_at(content, offset) == STORED)
        return;
    machine_lock();
    unsigned state = state_at(content, offset);
    unsigned char *chunk = content->bytes + offset - offset % CHUNK;
    if (state == JUNK)
        move(chunk, false, junk, false, CHUNK);
    else if (state != STORED)
        memset(chunk, (unsigned char)state, CHUNK);
    set_state(content, offset, STORED);
    machine_unlock();
}

unsigned char *content_expose(struct content *content, uint64_t offset, uint64_t size)
{
    for (uint64_t at = offset; at < offset + size; at += piece_at(at, offset + size))
        store_chunk(content, at);
    return content->bytes + offset;
}

void content_fill(struct content *content, uint64_t offset, unsigned char value, uint64_t size)
{
    for (uint64_t end = offset + size, piece; offset < end; offset += piece) {
        piece = piece_at(offset, end);
        if (piece == CHUNK && !content->is_open_to_cpu)
            set_state(content, offset, FILLED | value);
        else if (state_at(content, offset) != (FILLED | (unsigned)value))
            memset(content_expose(content, offset, piece), value, piece);
    }
}

static void store(struct content *content, uint64_t offset, const unsigned char *from, bool watch_from, uint64_t size)
{
    for (uint64_t end = offset + size, piece; offset < end; offset += piece, from += piece) {
        piece = piece_at(offset, end);
        if (piece < CHUNK)
            store_chunk(content, offset);
        move(content->bytes + offset, content->is_open_to_cpu, from, watch_from, piece);
        set_state(content, offset, STORED);
    }
}

void content_write(struct content *content, uint64_t offset, const unsigned char *from, uint64_t size)
{
    store(content, offset, from, true, size);
}

static const unsigned char *bytes_at(const struct content *content, uint64_t offset, unsigned state)
{
    return state == JUNK ? junk + offset % CHUNK : content->bytes + offset;
}

void content_read(const struct content *content, uint64_t offset, unsigned char *to, uint64_t size)
{
    for (uint64_t end = offset + size, piece; offset < end; offset += piece, to += piece) {
        piece = piece_at(offset, end);
        unsigned state = state_at(content, offset);
        if (state & FILLED)
            memset(to, (unsigned char)state, piece);
        else
            move(to, true, bytes_at(content, offset, state), content->is_open_to_cpu, piece);
    }
}

void content_copy(struct content *to, uint64_t to_offset, const struct content *from, uint64_t offset, uint64_t size)
{
    for (uint64_t end = offset + size, piece; offset < end; offset += piece, to_offset += piece) {
        piece = piece_at(offset, end);
        unsigned state = state_at(from, offset);
        if (state & FILLED)
            content_fill(to, to_offset, (unsigned char)state, piece);
        else
            store(to, to_offset, bytes_at(from, offset, state), from->is_open_to_cpu, piece);
    }
}
