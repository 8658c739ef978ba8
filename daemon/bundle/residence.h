/*
 * What the daemon knows of readers that sleep, and what it asks of them. See proto/residence.h.
 *
 * A reader is a *user* of a bundle's GPU node while it has that mapped, or has been granted a wake.
 */
#pragma once

#include "daemon/bundle/holder.h"

/* Nobody waits longer for a reader's background thread to notice that it has been asked. */
#define SILENT_AFTER_NS (500 * NS_PER_MS)

/* In the order of how hard it is to evict. */
enum activity {
    ACTIVITY_UNUSED,
    ACTIVITY_ASLEEP,
    ACTIVITY_BUSY, /* awake, and will sleep again */
    ACTIVITY_OPEN, /* awake until further notice */
    ACTIVITY_SILENT,
};

struct use {
    enum activity activity; /* of its hardest user; a held ticket counts as an open one */
    struct holder *whose;   /* that user, or NULL */
    uint64_t last_used;
};

struct use bundle_use(const struct bundle *bundle, uint64_t now);

/* Once for each time that the user has fallen silent. */
void use_log_silence(struct use use);

enum activity reader_activity(const struct holder *reader, uint64_t now);
bool reader_is_silent(const struct holder *reader, uint64_t now);
bool reader_is_asleep(const struct holder *reader);

/* Gives it something to answer. Returns false if it has no page, or has not answered an earlier time. */
bool reader_ping(struct holder *reader, uint64_t now);

/* Borrows the page's descriptor. `mapped` is the id of the GPU node that the reader says it has, or 0. */
int reader_watch(struct holder *reader, int page, uint64_t mapped, struct error *err);
void reader_unwatch(struct holder *reader);

/* It has been sent this node, or with NULL has unmapped the one that it had. */
void reader_set_node(struct holder *reader, struct node *node);

/* Tells the reader what the bundle's eviction now asks of it, if that has changed. */
void reader_update_ask(struct holder *reader);
