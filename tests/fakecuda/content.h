/*
 * The bytes of one allocation: a sparse file, mapped at an address that no user of the driver sees.
 * Each chunk is junk, one repeated value, or really stored, so only what is written byte by byte costs memory.
 */
#ifndef FAKECUDA_CONTENT_H
#define FAKECUDA_CONTENT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct content {
    unsigned char *mapping;
    size_t mapped;
    _Atomic uint16_t *chunks;
    unsigned char *bytes;
    bool is_open_to_cpu;
};

/* The start of the file, by which an exported descriptor is recognised. */
struct content_label {
    uint64_t magic, id, entry;
};

bool content_create(int fd, uint64_t size, uint64_t id, unsigned entry);
bool content_read_label(int fd, struct content_label *label);
bool content_map(struct content *content, int fd, uint64_t size);
void content_unmap(struct content *content);
/* For new content that the program will use through `bytes`. Every chunk is stored from now on, and starts as zero. */
void content_open_to_cpu(struct content *content, uint64_t size);

/* These lock the machine when they have to. */
void content_fill(struct content *content, uint64_t offset, unsigned char value, uint64_t size);
void content_write(struct content *content, uint64_t offset, const unsigned char *from, uint64_t size);
void content_read(const struct content *content, uint64_t offset, unsigned char *to, uint64_t size);
void content_copy(struct content *to, uint64_t to_offset, const struct content *from, uint64_t offset, uint64_t size);
unsigned char *content_expose(struct content *content, uint64_t offset, uint64_t size);

/* mmap behind the sanitizers' backs: they would shadow every one of the gigabytes that are never touched. */
void *map_untracked(size_t size, int protection, int flags, int fd);

#endif
