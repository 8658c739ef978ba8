#include "client/ctl/models/weights.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ctl/models/file.h"
#include "client/ctl/models/impostor.h"
#include "client/ctl/models/index.h"

#define MAX_NAMES 8

/* In the order in which each library tries them. A variant goes before the last dot, or in the place of a '%'. */
static const char *const standard_names[][MAX_NAMES] = {
    [LIBRARY_TRANSFORMERS] = {"model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
                              "pytorch_model.bin.index.json"},
    [LIBRARY_DIFFUSERS] = {"diffusion_pytorch_model.safetensors.index.json",
                           "diffusion_pytorch_model.safetensors%.index.json", "diffusion_pytorch_model.safetensors",
                           "diffusion_pytorch_model.bin", "diffusion_pytorch_model.bin.index.json"},
    [LIBRARY_TIMM] = {"model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth",
                      "open_clip_model.safetensors", "open_clip_pytorch_model.safetensors",
                      "open_clip_pytorch_model.bin", "open_clip_pytorch_model.pth"},
    [LIBRARY_PEFT] = {"adapter_model.safetensors", "adapter_model.bin"},
};

typedef bool (*name_test)(const char *name);

struct listing {
    const struct weights_query *query;
    struct dirent **entries;
    int count;
};

/* The first two of a library's names that a folder has. */
struct match {
    const char *first, *second;
};

static bool matches_any(const char *name, const char *const *patterns)
{
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0)
        patterns++;
    return *patterns != NULL;
}

static bool is_shard(const char *name)
{
    return fnmatch("*-[0-9]*-of-[0-9]*.safetensors", name, FNM_CASEFOLD) == 0;
}

/* What one rank of a distributed run saves. It holds slices of tensors, under the names of the whole ones. */
static bool is_rank_file(const char *name)
{
    return fnmatch("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors", name, 0) == 0;
}

bool weights_name_is_loadable(const char *name)
{
    if (index_has_name(name))
        return strcasestr(name, ".safetensors.") != NULL;
    return name_ends_with(name, ".safetensors") && !is_shard(name);
}

bool weights_name_is_pickle(const char *name)
{
    /* Shards, the state of a training run, and OpenVINO's files, which only share the suffix. */
    static const char *const others[] = {"*-[0-9]*-of-[0-9]*", "training_args.*", "optimizer*", "scheduler*", "scaler*",
                                         "rng_state*",         "random_states*",  "openvino*",  NULL};

    if (index_has_name(name))
        return strcasestr(name, ".bin.") != NULL;
    return impostor_has_pickle_name(name) && !matches_any(name, others);
}

bool weights_name_is_standard(const char *name)
{
    static const char *const stems[] = {"model[.-]*", "pytorch_model[.-]*", "diffusion_pytorch_model[.-]*", NULL};

    return matches_any(name, stems);
}

static bool is_standard_shard(const char *name)
{
    return is_shard(name) && weights_name_is_standard(name);
}

static bool is_pickled_model(const char *name)
{
    return impostor_has_pickle_name(name) && strcasestr(name, "model") && fnmatch("openvino*", name, 0) != 0;
}

/* How many names pass the test. *first is set only if there is one. */
static int count(const struct listing *listing, name_test test, const char **first)
{
    int found = 0;

    for (int i = 0; i < listing->count; i++)
        if (test(listing->entries[i]->d_name) && found++ == 0)
            *first = listing->entries[i]->d_name;
    return found;
}

static const char *find(const struct listing *listing, const char *name)
{
    for (int i = 0; i < listing->count; i++)
        if (strcmp(listing->entries[i]->d_name, name) == 0)
            return listing->entries[i]->d_name;
    return NULL;
}

/* In these functions, `dotted` is the variant with its dot, or "". */
static struct match match_library(const struct listing *listing, enum library library, const char *dotted)
{
    struct match match = {0};
    char name[2 * NAME_MAX];

    for (size_t i = 0; i < MAX_NAMES && standard_names[library][i] && !match.second; i++) {
        const char *plain = standard_names[library][i], *mark = strchr(plain, '%');
        const char *split = mark ? mark : strrchr(plain, '.');

        if (mark && !*dotted)
            continue;
        snprintf(name, sizeof(name), "%.*s%s%s", (int)(split - plain), plain, dotted, mark ? mark + 1 : split);
        if (listing->query->has_config || weights_name_is_loadable(name))
            *(match.first ? &match.second : &match.first) = find(listing, name);
    }
    return match;
}

/* Goes on to name the files that can be loaded, if there are any. */
static int append_candidates(const struct listing *listing, const char *lead, struct error *err)
{
    for (int i = 0; i < listing->count; i++)
        if (weights_name_is_loadable(listing->entries[i]->d_name)) {
            error_append(err, "%s %s", lead, listing->entries[i]->d_name);
            lead = "";
        }
    return error_with_status(err, GPUPOOL_E_INVALID);
}

static int refuse_pickle(const struct listing *listing, const char *name, struct error *err)
{
    error_format(err,
                 "%s: has no safetensors file of the model, only a pickle checkpoint, %s; convert it with "
                 "save_pretrained(safe_serialization=True)",
                 listing->query->folder, name);
    return append_candidates(listing, ", or give the path of one of these:", err);
}

static int take(const struct listing *listing, struct match match, const char *dotted, struct weights *out,
                struct error *err)
{
    if (!weights_name_is_loadable(match.first))
        return refuse_pickle(listing, match.first, err);
    snprintf(out->name, sizeof(out->name), "%s", match.first);
    if (match.second && weights_name_is_loadable(match.second))
        snprintf(out->passed_over, sizeof(out->passed_over), "%s", match.second);
    out->is_variant = *dotted != '\0';
    return 0;
}

static int choose_as_own_library(const struct listing *listing, const char *dotted, struct weights *out,
                                 struct error *err)
{
    struct match match = match_library(listing, listing->query->library, dotted);

    return match.first ? take(listing, match, dotted, out, err) : 0;
}

static int choose_as_any_library(const struct listing *listing, const char *dotted, struct weights *out,
                                 struct error *err)
{
    struct match transformers = match_library(listing, LIBRARY_TRANSFORMERS, dotted);
    struct match diffusers = match_library(listing, LIBRARY_DIFFUSERS, dotted);

    if (listing->query->library == LIBRARY_PEFT || (!transformers.first && !diffusers.first))
        return 0;
    if (transformers.first && diffusers.first)
        return error_set(err, GPUPOOL_E_INVALID,
                         "%s: has weights for both Transformers and diffusers, and no " CONFIG_NAME
                         " that tells which model it is; give the path of one of these: %s %s",
                         listing->query->folder, transformers.first, diffusers.first);
    return take(listing, transformers.first ? transformers : diffusers, dotted, out, err);
}

/* After a custom stem a dot need not start a variant, as in sd-v1.5.safetensors. So any name counts as a plain one. */
static bool is_of_variant(const char *name, const char *dotted)
{
    static const char *const around[][2] = {
        {"", ".safetensors"}, {".safetensors.index", ".json"}, {".safetensors", ".index.json"}};
    const char *stem_end = weights_name_is_standard(name) ? strchr(name, '.') : NULL;
    char suffix[2 * NAME_MAX];

    for (size_t i = 0; i < ARRAY_SIZE(around); i++) {
        snprintf(suffix, sizeof(suffix), "%s%s%s", around[i][0], dotted, around[i][1]);
        if (stem_end ? strcasecmp(stem_end, suffix) == 0 : name_ends_with(name, suffix))
            return true;
    }
    return false;
}

/* Only if no other file could be meant. Standard shards that lack their index are such files. */
static int choose_custom(const struct listing *listing, const char *dotted, struct weights *out, struct error *err)
{
    const char *only = NULL, *shard = NULL;
    int candidates = 0;

    for (int i = 0; i < listing->count; i++) {
        const char *name = listing->entries[i]->d_name;

        if (weights_name_is_loadable(name) && (!*dotted || is_of_variant(name, dotted)) && candidates++ == 0)
            only = name;
    }
    if (listing->query->standard_only || candidates != 1 || !is_of_variant(only, dotted) ||
        (!index_has_name(only) && count(listing, is_standard_shard, &shard) > 0))
        return 0;
    out->is_custom = true;
    return take(listing, (struct match){.first = only}, dotted, out, err);
}

/* Succeeds only if the folder has no weights at all. */
static int explain_none(const struct listing *listing, struct error *err)
{
    const char *folder = listing->query->folder, *name = NULL;

    if (count(listing, is_shard, &name) > 0 && count(listing, index_has_name, &(const char *){NULL}) == 0) {
        error_format(err, "%s: has shards such as %s, but their index (*.safetensors.index.json) is missing", folder,
                     name);
        return append_candidates(listing, "; download it, or give the path of one of these:", err);
    }
    if (count(listing, weights_name_is_loadable, &name) > 0) {
        error_format(err, "%s: choose the weights with --variant", folder);
        return append_candidates(listing, ", or give the path of one of these:", err);
    }
    return count(listing, is_pickled_model, &name) > 0 ? refuse_pickle(listing, name, err) : 0;
}

static int choose(const struct listing *listing, struct weights *out, struct error *err)
{
    static int (*const ways[])(const struct listing *, const char *, struct weights *,
                               struct error *) = {choose_as_own_library, choose_as_any_library, choose_custom};
    const struct weights_query *query = listing->query;
    char dotted[NAME_MAX + 1];
    const char *name = NULL;

    /* Transformers prefers them to any other file. */
    if (count(listing, is_rank_file, &name) > 0) {
        error_format(err,
                     "%s: is a distributed checkpoint, whose files such as %s hold slices of tensors; consolidate it",
                     query->folder, name);
        return append_candidates(listing, ", or give the path of one of these:", err);
    }
    snprintf(dotted, sizeof(dotted), ".%s", query->variant ? query->variant : "");
    for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
        int rc = query->variant ? ways[i](listing, dotted, out, err) : 0;
        if (rc == 0 && !out->name[0])
            rc = ways[i](listing, "", out, err);
        if (rc != 0 || out->name[0])
            return rc;
    }
    return query->standard_only ? 0 : explain_none(listing, err);
}

/* Leaves out the "._NAME" companions that macOS adds to a copied folder. */
static int is_visible(const struct dirent *entry)
{
    return entry->d_name[0] != '.';
}

int weights_choose(const struct weights_query *query, struct weights *out, struct error *err)
{
    struct listing listing = {.query = query};

    *out = (struct weights){0};
    listing.count = scandir(query->folder, &listing.entries, is_visible, versionsort);
    if (listing.count < 0)
        return error_errno(err, "%s: cannot list", query->folder);

    int rc = choose(&listing, out, err);
    for (int i = 0; i < listing.count; i++)
        free(listing.entries[i]);
    free(listing.entries);
    return rc;
}
