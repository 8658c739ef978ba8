/* What no document says of the driver. Each question prints what it finds, and judges nothing. */
#pragma once

#include "tests/contract/peer.h"

/* One line: the subject, and the result by name. Says whether that is success. */
bool answer(const char *subject, CUresult result);
__attribute__((format(printf, 2, 3))) void answer_text(const char *subject, const char *format, ...);

int device_attribute(CUdevice_attribute attribute); /* asked in a peer */

/* In sharing.c */
void ask_other_users(void);
void ask_descriptor_lifetime(void);
void ask_ipc_lifetime(void);
void ask_ipc_identity(void);
void ask_error_codes(void);
void ask_without_context(void);
void ask_read_only(void);

/* In timing.c */
void ask_last_write(void);
void ask_dead_recorder(void);
void ask_blocking(void);
void ask_costs(void);

/* In failing.c */
void ask_failures(void);

/* In counting.c */
void ask_pool_growth(void);
void ask_figures_during_capture(void);
void ask_real_sizes(void);
