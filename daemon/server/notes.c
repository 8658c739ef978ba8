#include "daemon/server/notes.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "daemon/core/presence.h"
#include "daemon/core/share.h"
#include "daemon/server/reply.h"
#include "proto/notes.h"

enum {
    LOOK_MS = 5, /* how long a note can lie unread when no request comes, and how long an unused invitation lasts */
    MAX_INVITED = 32, /* each request costs a look at this many pages at most. Further clients use their sockets. */
};

struct note_reader {
    struct client *client;
    struct note_page *page; /* the client can write all of it, at any time */
    uint64_t n_read, n_returned;
    uint64_t n_read_at_last_look;
    uint64_t read_at;   /* the moment at which its page was last read */
    struct event *look; /* pending while it is invited, and for a while after each request */
    struct list link;   /* in server->invited, which is in the order of read_at */
};

/* Moments only have to be in order, and a counter is cheaper than a clock. */
static uint64_t next_moment(struct server *server)
{
    return ++server->last_moment;
}

/* Says whether there were any. */
static bool read_notes(struct note_reader *reader)
{
    uint64_t n_written = reader->page->n_written;

    if (n_written == reader->n_read || reader->client->failed)
        return false;
    for (int i = 0; i < NOTES_PER_PAGE && reader->n_read != n_written && !reader->client->failed; i++) {
        struct note note = reader->page->notes[reader->n_read++ % NOTES_PER_PAGE];

        client_handle_note(reader->client, note.bytes, min_u64(note.size, sizeof(note.bytes)));
    }
    reader->page->n_read = reader->n_read;
    return true;
}

static void return_shares(struct note_reader *reader)
{
    struct session *session = reader->client->session;
    struct note_page *page = reader->page;

    while (session->n_unshared > 0 && reader->n_returned - page->n_taken < RETURNS_PER_PAGE) {
        shares_collect(session, &page->returns[reader->n_returned % RETURNS_PER_PAGE], 1);
        page->n_returned = ++reader->n_returned;
    }
    /* Written only when it changes, since this runs for every invited page at every request. */
    bool has_more = session->n_unshared > 0;
    if (page->has_more != has_more)
        page->has_more = has_more;
}

void notes_fall_due(struct client *client)
{
    client->notes_due = next_moment(client->server);
}

bool notes_read_own(struct client *client)
{
    return client->notes && read_notes(client->notes);
}

/* A page goes to the back as it is read, so the due ones come first, and new notes cannot keep a request waiting. */
bool notes_read_due(struct client *client)
{
    struct list *invited = &client->server->invited;

    if (client->notes_due == 0)
        return false;
    while (!list_is_empty(invited) && list_first(invited, struct note_reader, link)->read_at < client->notes_due) {
        struct note_reader *reader = list_pop(invited, struct note_reader, link);

        reader->read_at = next_moment(client->server);
        list_append(invited, &reader->link);
        if (read_notes(reader))
            return true;
    }
    client->notes_due = 0;
    /* It may have left a note just as its invitation was withdrawn. */
    return notes_read_own(client);
}

static void point_out_returns(struct note_reader *reader)
{
    Wire__Unshared none = WIRE__UNSHARED__INIT;
    Wire__Event event = WIRE__EVENT__INIT;

    event.body_case = WIRE__EVENT__BODY_UNSHARED;
    event.unshared = &none;
    if (reader->page->n_taken != reader->n_returned || reader->page->has_more)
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
    struct server *server = client->server;
    size_t n_invited = 0;

    list_for_each(struct note_reader, invited, &server->invited, link) {
        return_shares(invited);
        n_invited++;
    }
    if (!reader)
        return;
    if (list_is_empty(&reader->link)) {
        return_shares(reader);
        if (!evtimer_pending(reader->look, NULL))
            timer_set(reader->look, deadline_after(LOOK_MS));
        if (n_invited == MAX_INVITED)
            return;
        reader->read_at = next_moment(server);
        list_append(&server->invited, &reader->link);
    }
    /* Only now, or a note that answers this invitation could have been read ahead of its request. */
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
