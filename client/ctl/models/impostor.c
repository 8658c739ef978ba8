#include "client/ctl/models/impostor.h"

#include <string.h>

#include "client/ctl/models/file.h"

struct sample {
    const unsigned char *bytes;
    size_t size;
};

static bool starts_with(struct sample sample, const char *text)
{
    return sample.size >= strlen(text) && strncasecmp((const char *)sample.bytes, text, strlen(text)) == 0;
}

/* Without the byte order mark and the white space that an editor or a web server may put first. */
static struct sample trimmed(struct sample sample)
{
    size_t skip = starts_with(sample, "\xef\xbb\xbf") ? 3 : 0;

    while (skip < sample.size && sample.bytes[skip] != '\0' && strchr(" \t\r\n", sample.bytes[skip]))
        skip++;
    return (struct sample){sample.bytes + skip, sample.size - skip};
}

bool impostor_has_pickle_name(const char *path)
{
    static const char *const suffixes[] = {".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle"};

    for (size_t i = 0; i < ARRAY_SIZE(suffixes); i++)
        if (name_ends_with(path, suffixes[i]))
            return true;
    return false;
}

static bool is_pickle(const char *path, struct sample sample)
{
    bool named = impostor_has_pickle_name(path) || name_ends_with(path, ".safetensors");

    /* torch.save writes a zip archive that starts with data.pkl; before 1.6, a pickle of a magic number. */
    if (starts_with(sample, "PK\x03\x04"))
        return named || memmem(sample.bytes, sample.size, "data.pkl", 8);
    if (starts_with(sample, "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46"))
        return true;
    /* Any other pickle has a protocol number and then an opcode, which is too little to go by without the name. */
    return named && sample.size > 2 && sample.bytes[0] == 0x80 && sample.bytes[1] >= 2 && sample.bytes[1] <= 5 &&
           sample.bytes[2] != '\0' && strchr("\x95}]c(", sample.bytes[2]);
}

int impostor_check(const char *path, const void *start, size_t size, struct error *err)
{
    struct sample sample = {start, min_u64(size, IMPOSTOR_SAMPLE)};
    struct sample text = trimmed(sample);

    if (starts_with(text, "version https://git-lfs."))
        return error_set(err, GPUPOOL_E_INVALID,
                         "is a Git LFS pointer, not the file that it stands for; run `git lfs pull` in its repository");
    if (!name_ends_with(path, ".html") && (starts_with(text, "<!doctype html") || starts_with(text, "<html")))
        return error_set(err, GPUPOOL_E_INVALID,
                         "is a web page (HTML), as a download saves after an error or from the address of a preview; "
                         "download the file itself");
    if (is_pickle(path, sample))
        return error_set(err, GPUPOOL_E_INVALID,
                         "is a pickle checkpoint, which only Python can read; convert it with "
                         "safetensors.torch.save_file()");
    return 0;
}
