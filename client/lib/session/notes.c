#include "client/lib/session/notes.h"

#include <sys/mman.h>

#include "client/lib/session/fork.h"

bool notes_open(struct note_writer *writer, int fd)
{
    fork_defer();
    struct note_page *page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (page != MAP_FAILED)
        madvise(page, sizeof(*page), MADV_DONTFORK);
    fork_allow();
    writer->page = page == MAP_FAILED ? NULL : page;
    return writer->page != NULL;
}

static bool may_be_a_note(const Wire__Request *request)
{
    return (request->body_case == WIRE__REQUEST__BODY_RELEASE ||
            (request->body_case == WIRE__REQUEST__BODY_SHARE && !request->share->confirm)) &&
           wire__request__get_packed_size(request) < NOTE_SIZE;
}

enum note_result notes_leave(struct note_writer *writer, const Wire__Request *request)
{
    struct note_page *page = writer->page;

    if (!page || page->invitation != writer->last_sent || page->n_written - page->n_read >= NOTES_PER_PAGE ||
        !may_be_a_note(request)) {
        writer->last_sent = request->id;
        return NOTE_REFUSED;
    }
    struct note *note = &page->notes[page->n_written % NOTES_PER_PAGE];
    note->size = (uint8_t)wire__request__pack(request, note->bytes);
    page->n_written++;
    return page->invitation == writer->last_sent ? NOTE_LEFT : NOTE_UNSEEN;
}

void notes_take_returns(struct note_writer *writer, struct returns *out)
{
    struct note_page *page = writer->page;

    /* Read first: the daemon clears it only after the last id is in the page. */
    out->has_more = page && page->has_more;
    uint64_t first = page ? page->n_taken : 0;
    out->count = page ? min_u64(page->n_returned - first, RETURNS_PER_PAGE) : 0;

    for (size_t i = 0; i < out->count; i++)
        out->ids[i] = page->returns[(first + i) % RETURNS_PER_PAGE];
    if (out->count > 0)
        page->n_taken = first + out->count;
}

void notes_close(struct note_writer *writer)
{
    if (writer->page)
        munmap(writer->page, sizeof(*writer->page));
    *writer = (struct note_writer){0};
}
