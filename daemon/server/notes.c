#include "daemon/server/notes.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/core/presence.h"
#include "daemon/core/share.h"
#include "daemon/server/reply.h"
#include "proto/notes.h"

/* How long a note can lie unread when no request comes, and how long an unused invitation lasts. */
enum {
    LOOK_MS = 5
};

struct note_reader {
    struct client *client;
    struct note_page *page; /* the client can write all of it, at any time */
    uint64_t n_read, n_returned;
    uint64_t n_read_at_last_look;
    struct event *look; /* pending while it is invited */
    struct list link;   /* in server->invited */
};

static void read_notes(struct note_reader *reader)
{
    uint64_t n_written = reader->page->n_written;

    if (n_written == reader->n_read)
        return;
    for (int i = 0; i < NOTES_PER_PAGE && reader->n_read != n_written && !reader->client->failed; i++) {
        struct note note = reader->page->notes[reader->n_read++ % NOTES_PER_PAGE];

        client_handle_note(reader->client, note.bytes, min_u64(note.size, sizeof(note.bytes)));
    }
    reader->page->n_read = reader->n_read;
}

static void return_shares(struct note_reader *reader)
{
    struct session *session = reader->client->session;
    struct note_page *page = reader->page;

    while (session->n_unshared > 0 && reader->n_returned - page->n_taken < RETURNS_PER_PAGE) {
        shares_collect(session, &page->returns[reader->n_returned % RETURNS_PER_PAGE], 1);
        page->n_returned = ++reader->n_returned;
    }
}

void notes_read_all(struct server *server)
{
    list_for_each(struct note_reader, reader, &server->invited, link)
        read_notes(reader);
    list_for_each(struct note_reader, reader, &server->invited, link)
        return_shares(reader);
}

static void point_out_returns(struct note_reader *reader)
{
    Wire__Unshared none = WIRE__UNSHARED__INIT;
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_UNSHARED;
    event.unshared = &none;
    if (reader->page->n_taken != reader->n_returned)
        client_send_event(reader->client, &event);
}

void notes_return_shares(struct note_reader *reader)
{
    return_shares(reader);
    point_out_returns(reader);
}

static void withdraw(struct note_reader *reader)
{
    reader->page->invitation = 0;
    list_remove(&reader->link);
    point_out_returns(reader);
}

static void on_look(evutil_socket_t fd, short what, void *arg)
{
    struct note_reader *reader = arg;

    (void)fd, (void)what;
    if (reader->page->n_written == reader->n_read_at_last_look)
        withdraw(reader);
    else
        timer_set(reader->look, deadline_after(LOOK_MS));
    read_notes(reader);
    reader->n_read_at_last_look = reader->n_read;
}

void notes_before_request(struct client *client, uint64_t id)
{
    struct note_reader *reader = client->notes;

    if (reader && list_is_empty(&reader->link)) {
        list_append(&client->server->invited, &reader->link);
        timer_set(reader->look, deadline_after(LOOK_MS));
    }
    notes_read_all(client->server);
    /* Only now, or a note that answers this invitation could be read above, ahead of its request. */
    if (reader)
        reader->page->invitation = id;
}

/* Backed in full and sealed, so that reading it can never raise SIGBUS. */
static int make_page(struct note_page **out, int *fd, struct error *err)
{
    void *page = MAP_FAILED;

    *fd = memfd_create("notes", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd >= 0 && fallocate(*fd, 0, 0, sizeof(**out)) == 0 &&
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        page = mmap(NULL, sizeof(**out), PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (page == MAP_FAILED)
        return error_errno(err, "cannot make a page for notes");
    *out = page;
    return 0;
}

int notes_handle(struct client *client, uint64_t id, struct error *err)
{
    struct reply reply = {REPLY_INIT, .fds = {-1}, .n_fds = 1};

    /* From version 2 on a client cannot do without its page, so one that failed to map it may ask for another. */
    if (client->notes && client->protocol < 2)
        return error_set(err, GPUPOOL_E_EXISTS, "this connection has a page for notes already");
    struct note_reader *reader = calloc(1, sizeof(*reader));
    if (!reader)
        return error_no_heap(err);
    reader->client = client;
    list_init(&reader->link);
    reader->look = evtimer_new(client->server->core->loop, on_look, reader);

    int rc = reader->look ? make_page(&reader->page, &reply.fds[0], err) : error_no_heap(err);
    if (rc == 0 && client->protocol >= 2)
        rc = presence_open(client->session, &reply.fds[reply.n_fds++], err);
    if (rc == 0) {
        notes_free(client->notes);
        client->notes = reader;
        reply_send(client->session, id, &reply);
    } else {
        notes_free(reader);
    }
    if (reply.fds[0] >= 0)
        close(reply.fds[0]);
    return rc;
}

void notes_free(struct note_reader *reader)
{
    if (!reader)
        return;
    list_remove(&reader->link);
    timer_free(reader->look);
    if (reader->page)
        munmap(reader->page, sizeof(*reader->page));
    free(reader);
}
