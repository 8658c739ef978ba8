/* A note is handled after the request that invited it, however soon it is left. */
#include <sched.h>
#include <sys/mman.h>

#include "proto/notes.h"
#include "tests/support/harness.h"
#include "tests/support/raw.h"

static struct note_page *ask_for_page(struct raw *raw)
{
    raw_free(raw_call(raw, RAW_REQUEST(NOTES, .notes = RAW_EMPTY)));

    struct note_page *page = mmap(NULL, sizeof(*page), PROT_READ | PROT_WRITE, MAP_SHARED, raw->fds[0], 0);
    MUST(page != MAP_FAILED);
    return page;
}

static void leave_release(struct raw *raw, struct note_page *page, uint64_t hold)
{
    Wire__Release release = WIRE__RELEASE__INIT;
    struct note *note = &page->notes[page->n_written % NOTES_PER_PAGE];

    release.n_ids = 1;
    release.ids = &hold;
    note->size =
        (uint8_t)wire__request__pack(&RAW_REQUEST(RELEASE, .release = &release, .id = ++raw->last_id), note->bytes);
    page->n_written++;
}

/* A busy machine may keep this process away until the invitation has been withdrawn. */
static bool is_invited_soon(const struct note_page *page, uint64_t id)
{
    for (uint64_t deadline = deadline_after(10); now_ns() < deadline;)
        if (page->invitation == id)
            return true;
    return false;
}

/* On a shared core the daemon would finish each request before this process could see its invitation. */
static void use_different_cores(const struct daemon *daemon)
{
    cpu_set_t theirs, ours;
    size_t cpu = (size_t)sched_getcpu();

    MUST(sched_getaffinity(0, sizeof(theirs), &theirs) == 0);
    CPU_CLR(cpu, &theirs);
    if (CPU_COUNT(&theirs) == 0)
        skip_because("it needs two cores");
    CPU_ZERO(&ours);
    CPU_SET(cpu, &ours);
    MUST(sched_setaffinity(0, sizeof(ours), &ours) == 0);
    MUST(sched_setaffinity(daemon->pid, sizeof(theirs), &theirs) == 0);
}

TEST_ON(ON_HOST, a_release_in_a_note_never_overtakes_its_share)
{
    struct daemon *daemon = daemon_start(NULL);
    struct raw owner = raw_session(daemon->socket.chars), other = raw_session(daemon->socket.chars);
    struct note_page *page = ask_for_page(&owner), *others_page = ask_for_page(&other);
    Wire__Share share = WIRE__SHARE__INIT;

    use_different_cores(daemon);
    share.lease = raw_lease(&owner, -1, 2 * MIB).hold;
    share.size = 1;
    for (unsigned round = 0; round < test_rounds(40); round++) {
        /* The other's notes are read first, which gives the owner time to leave one. */
        WAIT_UNTIL(page->invitation == 0);
        raw_ping(&other);
        while (others_page->n_written - others_page->n_read < NOTES_PER_PAGE)
            leave_release(&other, others_page, 0);

        assert_true(raw_send(&owner, RAW_REQUEST(SHARE, .share = &share), NULL, 0));
        uint64_t id = owner.last_id;
        if (is_invited_soon(page, id))
            leave_release(&owner, page, id);
        else
            raw_release(&owner, id);
        raw_ping(&owner);
    }

    /* A share whose release came too early would keep the node. */
    raw_release(&owner, share.lease);
    assert_int_equal(daemon_stats(daemon, -1).leased_bytes, 0);
    raw_close(&owner);
    raw_close(&other);
}
