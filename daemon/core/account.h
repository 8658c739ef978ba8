/*
 * An account is one session's part in a budget. A process's account has a *charge*: the bytes that the process may
 * allocate from the driver without asking. It counts them in a page that the daemon can read; see proto/account.h.
 */
#pragma once

#include "daemon/core/budget.h"

struct account_page;

struct account {
    struct budget *budget;
    struct session *session;
    struct list link; /* in budget->accounts */
    uint64_t key;
    bool is_for_process;       /* the runner's only keeps the reservation in the ledger */
    struct account_page *page; /* NULL if it is the runner's, or was not stored. The client can write all of it */

    uint64_t charged;
    uint64_t recent_peak; /* since the budget's last review */
    struct list pledges;  /* whose claims go on */
    struct list granted;  /* pledges for a charge, oldest first. A client may leave any number of them */

    /* Its charge, or its job's reservation, limit or peak, has changed. It is not called once the account is ending. */
    void (*changed)(struct account *account);
    bool is_ending;
};

/*
 * A pledge is a claim's request for a higher charge, or for a reservation. While it lasts, the bytes that it was
 * granted are not taken back, so the process has time to use them.
 */
struct pledge {
    struct account *account; /* NULL once that has ended, or has its reservation */
    struct list link;
    bool reserves;
    uint64_t asked; /* bytes */
    uint64_t floor; /* once it is granted, what the account will use with them */
};

/* The caller has set the session, the key, the page, is_for_process and changed(). It begins with no charge. */
void account_begin(struct account *account, struct budget *budget);
void account_end(struct account *account);

/* Counts what an earlier run had granted. */
void account_restore(struct account *account, uint64_t charged);

uint64_t account_use(const struct account *account);

void pledge_begin(struct pledge *pledge, struct account *account, uint64_t bytes, bool reserves);
void pledge_grant(struct pledge *pledge, uint64_t size); /* at least what was asked */
void pledge_end(struct pledge *pledge);

/* ---- For budget.c, which updates the budget afterwards. ---- */

/* Makes the charge what the process uses, or `kept` if that is more and the charge covers it. */
void account_settle(struct account *account, uint64_t kept);

/* The most that it has used since the last call. */
uint64_t account_take_peak(struct account *account);

/* `share` is how much more it may take while there is no daemon. */
void account_allow(struct account *account, uint64_t allowed, uint64_t share, uint64_t limit);
