#include "tests/chaos/board.h"

#include <fcntl.h>
#include <getopt.h>
#include <sys/mman.h>

struct board *board;

void *shared_map(const char *name, size_t size)
{
    int fd = open(scratch_path(name).chars, O_RDWR | O_CREAT | O_CLOEXEC, 0600);

    MUST(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    MUST(memory != MAP_FAILED);
    close(fd);
    return memory;
}

void board_map(void)
{
    board = shared_map("board", sizeof(*board));
}

/* With room for as many bytes again. */
static unsigned char *stamp_bytes(size_t size, uint64_t stamp)
{
    size_t words = size / sizeof(stamp) + 1;
    uint64_t *bytes = malloc(2 * words * sizeof(stamp));

    MUST(bytes);
    for (size_t i = 0; i < words; i++)
        bytes[i] = random_next(&stamp);
    return (unsigned char *)bytes;
}

void stamp_write(int device, void *to, size_t size, uint64_t stamp)
{
    unsigned char *bytes = stamp_bytes(size, stamp);

    device_write(device, to, bytes, size);
    free(bytes);
}

void stamp_check(int device, const void *from, size_t size, uint64_t stamp, const char *what)
{
    unsigned char *expected = stamp_bytes(size, stamp), *found = expected + size;

    device_read(device, found, from, size);
    if (memcmp(found, expected, size) != 0) {
        size_t at = 0;
        while (found[at] == expected[at])
            at++;
        die("WRONG BYTE in %s of %zu bytes: byte %zu is %#x, not %#x", what, size, at, found[at], expected[at]);
    }
    board->tallies[TALLY_BYTES] += size;
    free(expected);
}

bool numbers_parse(int argc, char **argv, const struct number_option *numbers, size_t n)
{
    struct option options[8] = {0};

    MUST(n < ARRAY_SIZE(options));
    for (size_t i = 0; i < n; i++)
        options[i] = (struct option){numbers[i].name, required_argument};
    for (int index = 0, option; (option = getopt_long(argc, argv, "", options, &index)) != -1;) {
        char *end = NULL;
        if (option != 0)
            return false;
        *numbers[index].value = (unsigned)strtoul(optarg, &end, 10);
        if (end == optarg || *end)
            return false;
    }
    return optind == argc;
}
