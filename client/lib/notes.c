#include "client/lib/notes.h"

#include <sys/mman.h>

#include "client/lib/connection.h"
#include "client/lib/fork.h"

enum {
    TICKETS_WITHOUT_NOTES = 16
};

static struct note_page *map_page(int fd)
{
    fork_defer();
    struct note_page *page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page != MAP_FAILED)
        madvise(page, sizeof(*page), MADV_DONTFORK);
    fork_allow();
    return page == MAP_FAILED ? NULL : page;
}

void notes_count_ticket(gpupool *pool)
{
    struct connection *connection = pool->connection;
    struct note_writer *writer = &connection->notes;

    pthread_mutex_lock(&connection->lock);
    bool wanted = !writer->page && ++writer->tickets == TICKETS_WITHOUT_NOTES;
    pthread_mutex_unlock(&connection->lock);
    if (!wanted)
        return;

    struct call call = {CALL_INIT, .once = true};
    Wire__Empty empty = WIRE__EMPTY__INIT;
    struct error ignored;

    call.request.body_case = WIRE__REQUEST__BODY_NOTES;
    call.request.notes = &empty;
    if (rpc_call(pool, &call, &ignored) != 0)
        return;
    pthread_mutex_lock(&connection->lock);
    if (call.n_reply_fds == 1 && connection->up && connection->run == call.run && !writer->page)
        writer->page = map_page(call.reply_fds[0]);
    pthread_mutex_unlock(&connection->lock);
    call_end(&call);
}

static bool may_be_a_note(const Wire__Request *request)
{
    return (request->body_case == WIRE__REQUEST__BODY_RELEASE ||
            (request->body_case == WIRE__REQUEST__BODY_SHARE && !request->share->confirm)) &&
           wire__request__get_packed_size(request) < NOTE_SIZE;
}

bool notes_leave(gpupool *pool, const Wire__Request *request)
{
    struct note_writer *writer = &pool->connection->notes;
    struct note_page *page = writer->page;

    if (!page || page->invitation != writer->last_sent || page->n_written - page->n_read >= NOTES_PER_PAGE ||
        !may_be_a_note(request)) {
        writer->last_sent = request->id;
        return false;
    }
    struct note *note = &page->notes[page->n_written % NOTES_PER_PAGE];
    note->size = (uint8_t)wire__request__pack(request, note->bytes);
    page->n_written++;
    if (page->invitation != writer->last_sent)
        connection_send_release(pool, 0, 0); /* of nothing */
    return true;
}

size_t notes_take_returns(gpupool *pool, uint64_t ids[RETURNS_PER_PAGE])
{
    size_t count = 0;

    pthread_mutex_lock(&pool->connection->lock);
    struct note_page *page = pool->connection->notes.page;
    for (; page && count < RETURNS_PER_PAGE && page->n_taken != page->n_returned; page->n_taken++)
        ids[count++] = page->returns[page->n_taken % RETURNS_PER_PAGE];
    pthread_mutex_unlock(&pool->connection->lock);
    return count;
}

void notes_close(struct note_writer *writer)
{
    if (writer->page)
        munmap(writer->page, sizeof(*writer->page));
    *writer = (struct note_writer){0};
}
