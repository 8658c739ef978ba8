/*
 * The last descriptors below the daemon's open-file limit are a reserve, so that gpupoolctl can connect when programs
 * have taken all the others. The kernel gives out the lowest free number, so a descriptor's number tells how full the
 * table is, whoever has filled it.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"

enum file_user {
    FILES_FOR_PROGRAMS,
    FILES_FOR_CONTROL, /* anybody's gpupoolctl: the first half of the reserve too */
    FILES_FOR_ADMIN,   /* an administrator's: all of it */
};

/* Raises the soft limit, which is low only for the sake of select(), to the hard one. Returns the limit. */
uint64_t files_raise_limit(void);

unsigned files_reserve_size(void);
bool files_are_reserved_from(int fd, enum file_user user);

/* These fail with GPUPOOL_E_LIMIT if the descriptor, or the next one to be opened, is not for this user. */
int files_check(int fd, enum file_user user, struct error *err);
int files_check_next(enum file_user user, struct error *err);
