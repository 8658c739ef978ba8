#include "client/ctl/models/weights.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/impostor.h"
#include "client/ctl/models/index.h"

/* Each test takes a file's name and the variant with its dot, or "". */
typedef bool (*name_test)(const char *name, const char *variant);

struct listing {
    const char *folder;
    struct dirent **entries;
    int count;
};

static bool is_shard(const char *name, const char *variant)
{
    (void)variant;
    return fnmatch("*-[0-9]*-of-[0-9]*.safetensors", name, FNM_CASEFOLD) == 0;
}

/* Of any variant. */
static bool is_loadable(const char *name, const char *variant)
{
    if (index_has_name(name))
        return strcasestr(name, ".safetensors.") != NULL;
    return name_ends_with(name, ".safetensors") && !is_shard(name, variant);
}

/* Training leaves pickles that are not weights, such as training_args.bin. */
static bool is_pickled_model(const char *name, const char *variant)
{
    (void)variant;
    return impostor_has_pickle_name(name) && strcasestr(name, "model");
}

/* The length of the name's stem, or 0 if the rest is not what a file of this variant ends with. */
static size_t stem_length(const char *name, const char *variant)
{
    /* A single file, an index, and an index as older releases of diffusers named it. */
    static const char *const around[][2] = {
        {"", ".safetensors"}, {".safetensors.index", ".json"}, {".safetensors", ".index.json"}};
    char suffix[2 * NAME_MAX];

    for (size_t i = 0; i < ARRAY_SIZE(around); i++) {
        snprintf(suffix, sizeof(suffix), "%s%s%s", around[i][0], variant, around[i][1]);
        if (name_ends_with(name, suffix) && !is_shard(name, variant))
            return strlen(name) - strlen(suffix);
    }
    return 0;
}

static size_t standard_stem_length(const char *name)
{
    static const char *const stems[] = {"model.", "diffusion_pytorch_model."};

    for (size_t i = 0; i < ARRAY_SIZE(stems); i++)
        if (strncasecmp(name, stems[i], strlen(stems[i])) == 0)
            return strlen(stems[i]) - 1;
    return 0;
}

static bool is_standard(const char *name, const char *variant)
{
    return standard_stem_length(name) > 0 && standard_stem_length(name) == stem_length(name, variant);
}

/* After any other stem, a dot need not start a variant: "sd-v1.5.safetensors". */
static bool is_custom(const char *name, const char *variant)
{
    return standard_stem_length(name) == 0 && stem_length(name, variant) > 0;
}

/* How many names pass the test. *first is set only if there is one. */
static int count(const struct listing *listing, name_test test, const char *variant, const char **first)
{
    int found = 0;

    for (int i = 0; i < listing->count; i++)
        if (test(listing->entries[i]->d_name, variant) && found++ == 0)
            *first = listing->entries[i]->d_name;
    return found;
}

/* In name order a single file comes before an index of the same stem, and transformers prefers it too. */
static const char *pick(const struct listing *listing, const char *variant)
{
    const char *name = NULL;

    if (count(listing, is_standard, variant, &name) > 0 || count(listing, is_custom, variant, &name) == 1)
        return name;
    return NULL;
}

/* Succeeds only if the folder has no weights at all. */
static int explain_none(const struct listing *listing, struct error *err)
{
    const char *name = NULL;

    if (count(listing, is_loadable, "", &name) > 0) {
        error_format(err, "%s: choose the weights with --variant, or give the path of one of these:", listing->folder);
        for (int i = 0; i < listing->count; i++)
            if (is_loadable(listing->entries[i]->d_name, ""))
                error_append(err, " %s", listing->entries[i]->d_name);
        return error_with_status(err, GPUPOOL_E_INVALID);
    }
    if (count(listing, is_shard, "", &name) > 0)
        return error_set(err, GPUPOOL_E_NOT_FOUND,
                         "%s: has shards such as %s, but their index (*.safetensors.index.json) is missing",
                         listing->folder, name);
    if (count(listing, is_pickled_model, "", &name) > 0)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%s: has no safetensors file, only a pickle checkpoint, %s; convert it with "
                         "save_pretrained(safe_serialization=True)",
                         listing->folder, name);
    return 0;
}

/* Leaves out the "._NAME" companions that macOS adds to a copied folder. */
static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

int weights_choose(const char *folder, const char *variant, struct weights *out, struct error *err)
{
    struct listing listing = {.folder = folder};
    char dotted[NAME_MAX + 1];
    const char *name = NULL;

    listing.count = scandir(folder, &listing.entries, is_visible, versionsort);
    if (listing.count < 0)
        return error_errno(err, "%s: cannot list", folder);
    if (variant) {
        snprintf(dotted, sizeof(dotted), ".%s", variant);
        name = pick(&listing, dotted);
    }
    out->is_variant = name != NULL;
    if (!name)
        name = pick(&listing, "");
    snprintf(out->name, sizeof(out->name), "%s", name ? name : "");

    int rc = name ? 0 : explain_none(&listing, err);
    for (int i = 0; i < listing.count; i++)
        free(listing.entries[i]);
    free(listing.entries);
    return rc;
}
