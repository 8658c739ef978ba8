#include "daemon/core/account.h"

#include <sys/mman.h>

#include "proto/account.h"

static void set_charge(struct account *account, uint64_t charged)
{
    struct budget *budget = account->budget;

    if (charged == account->charged)
        return;
    budget->charged += charged - account->charged;
    account->charged = charged;
    account->changed(account);
}

void account_begin(struct account *account, struct budget *budget)
{
    account->budget = budget;
    list_init(&account->pledges);
    list_init(&account->granted);
    list_append(&budget->accounts, &account->link);
    account->session->devices[budget->device->index].n_mapped += account->is_for_process;
}

void account_end(struct account *account)
{
    struct budget *budget = account->budget;

    account->is_ending = true;
    budget_update_peak(budget);
    list_for_each_safe(struct pledge, pledge, &account->pledges, link)
        pledge_end(pledge);
    list_for_each_safe(struct pledge, pledge, &account->granted, link)
        pledge_end(pledge);
    list_remove(&account->link);
    account->session->devices[budget->device->index].n_mapped -= account->is_for_process;
    if (account->page)
        munmap(account->page, sizeof(*account->page));
    budget->charged -= account->charged;
    budget_update(budget);
}

void account_restore(struct account *account, uint64_t charged)
{
    set_charge(account, charged);
    budget_update(account->budget);
}

uint64_t account_use(const struct account *account)
{
    return account->page ? min_u64(account->page->used, account->charged) : account->charged;
}

uint64_t account_take_peak(struct account *account)
{
    uint64_t peak =
        account->page ? min_u64(atomic_exchange(&account->page->peak, 0), account->budget->device->size) : 0;

    account->recent_peak = max_u64(account->recent_peak, peak);
    return peak;
}

/* What it uses, or is about to. Each grant's floor is above the earlier ones'. */
static uint64_t floor_of(const struct account *account)
{
    uint64_t pledged =
        list_is_empty(&account->granted) ? 0 : container_of(account->granted.prev, struct pledge, link)->floor;

    return max_u64(account_use(account), pledged);
}

void account_settle(struct account *account, uint64_t kept)
{
    struct account_page *page = account->page;

    if (!page)
        return;
    /* It went on while there was no daemon, or found that the driver had taken more than it could foresee. */
    uint64_t used = page->used;
    if (used > account->charged) {
        set_charge(account, account->charged + min_u64(used - account->charged, budget_trust(account->budget)));
        budget_update(account->budget);
        return;
    }
    uint64_t needed = max_u64(floor_of(account), kept);
    if (needed >= account->charged)
        return;
    page->allowed = min_u64(page->allowed, needed);
    set_charge(account, max_u64(needed, account_use(account)));
}

void account_allow(struct account *account, uint64_t allowed, uint64_t share, uint64_t limit)
{
    account->page->limit = limit;
    account->page->allowed = allowed;
    account->page->allowed_alone = allowed + share;
}

void pledge_begin(struct pledge *pledge, struct account *account, uint64_t bytes, bool reserves)
{
    *pledge = (struct pledge){.account = account, .reserves = reserves, .asked = bytes};
    list_append(&account->pledges, &pledge->link);
}

void pledge_grant(struct pledge *pledge, uint64_t size)
{
    struct account *account = pledge->account;

    list_remove(&pledge->link);
    if (account && pledge->reserves) {
        pledge->account = NULL;
        budget_reserve(account->budget, max_u64(account->budget->reserved, pledge->asked));
    } else if (account) {
        pledge->floor = floor_of(account) + pledge->asked;
        list_append(&account->granted, &pledge->link);
        set_charge(account, account->charged + size);
        budget_update(account->budget);
    }
}

void pledge_end(struct pledge *pledge)
{
    list_remove(&pledge->link);
    pledge->account = NULL;
}
