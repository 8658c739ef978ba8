#include "tests/compat/player.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/raw.h"

#define CONNECTION(player, message) (&(player)->connections[(message)->connection % MAX_CONNECTIONS])

static void link_reset(struct link *link)
{
    *link = (struct link){.fd = -1, .max_size = PROTOCOL_MAX_REPLY};
    link_init(link);
}

void player_init(struct player *player, const char *socket_path)
{
    *player = (struct player){.socket_path = socket_path};
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        link_reset(&player->connections[i].replies);
        link_reset(&player->connections[i].events);
    }
}

void player_clear(struct player *player)
{
    for (size_t i = 0; i < MAX_CONNECTIONS; i++) {
        link_close(&player->connections[i].replies);
        link_close(&player->connections[i].events);
    }
    while (player->n_files > 0)
        close(player->files[--player->n_files].fd);
}

static bool send_request(struct player *player, const Recording__Message *message)
{
    struct link *link = &CONNECTION(player, message)->replies;

    if (link->fd < 0)
        MUST((link->fd = raw_dial(player->socket_path)) >= 0);
    return ids_send(&player->ids, link->fd, message, &CONNECTION(player, message)->events.fd);
}

static bool write_runs(const struct player *player, int fd, const Recording__File *changes)
{
    bool written = true;

    for (size_t i = 0; written && i < changes->n_runs; i++) {
        ProtobufCBinaryData bytes = bytes_copy(changes->runs[i]->bytes.data, changes->runs[i]->bytes.len);
        ids_translate(&player->ids, bytes);
        written = pwrite(fd, bytes.data, bytes.len, (off_t)(changes->runs[i]->offset % GIB)) == (ssize_t)bytes.len;
        free(bytes.data);
    }
    return written;
}

static bool write_shared(const struct player *player, const Recording__Message *message)
{
    for (const struct shared_file *file = player->files; file < player->files + player->n_files; file++)
        if (file->reply == message->reply && file->index == message->fd_index && message->n_files > 0)
            return write_runs(player, file->fd, message->files[0]);
    return false;
}

static void hang_up(struct link *link)
{
    link_close(link);
    link_reset(link);
}

bool player_act(struct player *player, const Recording__Message *message)
{
    if (message->kind == RECORDING__MESSAGE__KIND__REQUEST)
        return send_request(player, message);
    if (message->kind == RECORDING__MESSAGE__KIND__WRITE)
        return write_shared(player, message);
    if (message->kind == RECORDING__MESSAGE__KIND__HANG_UP) {
        hang_up(&CONNECTION(player, message)->replies);
        hang_up(&CONNECTION(player, message)->events);
    }
    return true;
}

static void *receive(struct link *link, const ProtobufCMessageDescriptor *type, struct fd_group *group)
{
    enum link_result result = LINK_CLOSED;
    struct frame frame;
    struct error err;

    while (link->fd >= 0 && (result = link_next(link, &frame, &err)) == LINK_AGAIN)
        if (link_receive(link, MSG_DONTWAIT, &err) != LINK_OK)
            return NULL;
    if (result == LINK_CLOSED)
        return NULL;
    void *message = result == LINK_OK ? protobuf_c_message_unpack(type, NULL, frame.size, frame.data) : NULL;
    if (!message)
        die("the daemon sent a garbled %s", type->short_name);
    *group = frame.group;
    return message;
}

Wire__Reply *player_reply(struct player *player, const Recording__Message *like, unsigned *n_fds)
{
    struct fd_group group = {0};
    Wire__Reply *reply = receive(&CONNECTION(player, like)->replies, &wire__reply__descriptor, &group);

    for (unsigned i = 0; i < group.n; i++) {
        if (player->n_files < MAX_SHARED_FILES)
            player->files[player->n_files++] = (struct shared_file){reply->id, i, group.fds[i]};
        else
            close(group.fds[i]);
    }
    *n_fds = group.n;
    return reply;
}

Wire__Event *player_event(struct player *player, const Recording__Message *like)
{
    struct fd_group none;

    return receive(&CONNECTION(player, like)->events, &wire__event__descriptor, &none);
}

static void learn_from_run(struct ids *ids, int fd, const Recording__File__Run *run)
{
    for (size_t at = 0; at + sizeof(uint64_t) <= run->bytes.len; at += sizeof(uint64_t)) {
        uint64_t recorded, actual;
        memcpy(&recorded, run->bytes.data + at, sizeof(recorded));
        if (pread(fd, &actual, sizeof(actual), (off_t)(run->offset % GIB + at)) == sizeof(actual) &&
            actual > UINT32_MAX && actual != recorded)
            ids_learn(ids, recorded, actual);
    }
}

void player_learn_from_files(struct player *player, const Recording__Message *recorded, uint64_t reply)
{
    for (const struct shared_file *file = player->files; file < player->files + player->n_files; file++) {
        if (file->reply != reply || file->index >= recorded->n_files)
            continue;
        for (size_t i = 0; i < recorded->files[file->index]->n_runs; i++)
            learn_from_run(&player->ids, file->fd, recorded->files[file->index]->runs[i]);
    }
}
