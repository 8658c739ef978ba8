/* Plays the clients of a recording to a daemon, byte for byte but for the ids. Nothing here waits. */
#pragma once

#include "tests/compat/ids.h"

enum {
    MAX_SHARED_FILES = 64
};

struct player {
    const char *socket_path;
    struct ids ids;
    struct {
        struct link replies, events;
    } connections[MAX_CONNECTIONS];
    struct shared_file {
        uint64_t reply;
        unsigned index;
        int fd;
    } files[MAX_SHARED_FILES];
    size_t n_files;
};

void player_init(struct player *player, const char *socket_path);
void player_clear(struct player *player);

/* Does what a request, a write or a hang-up says, and ignores the rest. Says whether it could. */
bool player_act(struct player *player, const Recording__Message *message);

/* The next that has arrived on the connection of `like`, which the caller frees; or NULL. */
Wire__Reply *player_reply(struct player *player, const Recording__Message *like, unsigned *n_fds);
Wire__Event *player_event(struct player *player, const Recording__Message *like);

/* Some ids, such as a consumer's, reach a client only in the shared memory that a reply brings. */
void player_learn_from_files(struct player *player, const Recording__Message *recorded, uint64_t reply);
