/*
 * The file of a hub or a board goes on past it with an *annex*: for the reasons of aborts, or for the cells' records.
 * The daemon neither maps nor backs it, so it takes memory only where a producer writes. A file that the first release
 * made has none, and its channel works without those two things.
 */
#pragma once

#include "common/base.h"

/* A multiple of every page size. */
static inline size_t annex_offset(size_t size_before)
{
    return round_up(size_before, 65536);
}
