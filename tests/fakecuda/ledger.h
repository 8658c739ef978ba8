/* Who holds which allocation, and what each GPU is charged. Every call needs the machine locked. */
#ifndef FAKECUDA_LEDGER_H
#define FAKECUDA_LEDGER_H

#include "tests/fakecuda/machine.h"

struct entry *ledger_add(int gpu, uint64_t size, uint64_t charge); /* held by this process; NULL if it does not fit */
bool ledger_recharge(struct entry *entry, uint64_t charge);        /* false if it does not fit */
void ledger_hold(struct entry *entry);
void ledger_release(struct entry *entry);
bool ledger_is_held_by(const struct entry *entry, unsigned slot); /* and that process is alive */
void ledger_sweep(void); /* frees what only dead processes and closed descriptors held */

int ledger_open_file(const struct entry *entry, int flags);
int ledger_export(struct entry *entry); /* a descriptor that keeps the entry, whoever has it; or -1 */

#endif
