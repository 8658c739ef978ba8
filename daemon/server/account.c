#include "daemon/server/account.h"

#include <stdlib.h>
#include <unistd.h>

#include "daemon/core/page.h"
#include "daemon/server/job.h"
#include "daemon/server/record.h"
#include "daemon/server/reply.h"
#include "proto/account.h"

struct held_account {
    struct hold hold;
    struct account account;
    uint64_t page_key; /* in the ledger, or 0 */
};

static void on_account_ended(struct hold *hold, enum hold_end how)
{
    struct held_account *held = container_of(hold, struct held_account, hold);

    (void)how;
    account_end(&held->account);
    if (held->page_key != 0)
        ledger_drop_fd(hold->session->core->ledger, held->page_key);
    free(held);
}

/* The driver keeps a program's memory until the program has ended, whatever becomes of its socket. */
static bool always(const struct hold *hold)
{
    (void)hold;
    return true;
}

static const struct hold_type account_type = {.end = on_account_ended, .waits_for_exit = always};

/* A full store is no reason to refuse: the client opens its account again after a restart. */
static void record_account(struct account *account)
{
    struct held_account *held = container_of(account, struct held_account, account);
    const struct budget *budget = account->budget;
    Wire__AccountRecord body = WIRE__ACCOUNT_RECORD__INIT;
    Wire__Record record = WIRE__RECORD__INIT;
    struct described_terms terms;
    struct error ignored;

    body.job = job_terms_to_wire(&budget->job->terms, &terms);
    body.device = uuid_to_wire(&budget->device->uuid);
    body.key = account->key;
    body.charged = account->charged;
    body.reserved = budget->reserved;
    body.peak = budget->peak;
    body.page = held->page_key;
    record.body_case = WIRE__RECORD__BODY_ACCOUNT;
    record.account = &body;
    record_hold(&held->hold, &record, &ignored);
}

static void begin_account(struct held_account *held, struct session *session, uint64_t id, struct budget *budget,
                          uint64_t key)
{
    held->account.session = session;
    held->account.key = key;
    held->account.is_for_process = session != session->job->runner;
    held->account.changed = record_account;
    hold_begin(&held->hold, &account_type, session, id);
    account_begin(&held->account, budget);
}

/* Returns their charge. */
static uint64_t end_earlier_accounts(const struct account *fresh)
{
    uint64_t charged = 0;

    list_for_each_safe(struct account, account, &fresh->budget->accounts, link) {
        if (account == fresh || (account->key != fresh->key && account->session != fresh->session))
            continue;
        charged += account->charged;
        hold_end(&container_of(account, struct held_account, account)->hold, HOLD_RELEASED);
    }
    return charged;
}

/* With the page, the next run sees what the process uses before that has reconnected, which a stopped one does not. */
static int take_page(struct held_account *held, struct core *core, int fd, struct error *err)
{
    uint64_t key = core_new_id(core);
    struct error ignored;

    held->account.page = page_map(fd, sizeof(*held->account.page), err);
    if (!held->account.page)
        return error_with_status(err, err->status);
    if (ledger_store_fd(core->ledger, key, fd, &ignored) == 0)
        held->page_key = key;
    return 0;
}

static void restore_page(struct held_account *held, struct core *core, uint64_t key)
{
    int fd = key != 0 && !core_id_is_to_come(core, key) ? ledger_take_fd(core->ledger, key) : -1;
    struct error ignored;

    if (fd < 0)
        return;
    held->page_key = key;
    held->account.page = page_map(fd, sizeof(*held->account.page), &ignored);
    close(fd);
}

int account_handle_open(struct request *request, const Wire__OpenAccount *message, struct error *err)
{
    struct session *session = request->session;
    struct budget *budget;

    if (request->n_fds != (session != session->job->runner))
        return error_set(err, GPUPOOL_E_PROTOCOL, "an account needs one page, and the runner's needs none");
    int rc = job_find_budget(request, message->device, &budget, err);
    if (rc != 0)
        return rc;
    struct held_account *held = calloc(1, sizeof(*held));
    if (!held)
        return error_no_heap(err);
    if (request->n_fds > 0 && (rc = take_page(held, session->core, request->fds[0], err)) != 0) {
        free(held);
        return rc;
    }
    begin_account(held, session, request->message->id, budget, message->key);
    account_restore(&held->account, end_earlier_accounts(&held->account));
    budget_settle(budget);
    uint64_t believed = min_u64(message->reserved, budget_use(budget) + budget_available(budget));
    budget_reserve(budget, max_u64(budget->reserved, believed));
    reply_ok(session, request->message->id);
    return 0;
}

bool account_handle_record(struct server *server, struct session *session, const Wire__Record *record, ledger_slot slot)
{
    const Wire__AccountRecord *body = record->account;
    struct job_terms terms = job_terms_from_wire(body->job);
    struct device *device;
    struct budget *budget;
    struct error ignored;

    if (!session->job || body->charged > MAX_COUNT || body->reserved > MAX_COUNT ||
        record_device(server, body->device, &device, &ignored) != 0 ||
        budget_get(session, device, &budget, &ignored) != 0 || !budget)
        return false;
    struct held_account *held = calloc(1, sizeof(*held));
    if (!held)
        return false;
    job_revise(session->job, &terms);
    budget->peak = max_u64(budget->peak, body->peak);
    budget_reserve(budget, max_u64(budget->reserved, body->reserved));
    held->hold.slot = slot;
    restore_page(held, session->core, body->page);
    begin_account(held, session, record->hold, budget, body->key);
    account_restore(&held->account, body->charged);
    budget_settle(budget);
    return true;
}

struct account *account_of_hold(struct session *session, uint64_t id)
{
    struct hold *hold = hold_find(session, id, &account_type);

    return hold ? &container_of(hold, struct held_account, hold)->account : NULL;
}
