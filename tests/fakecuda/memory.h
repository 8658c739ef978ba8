/* cuMemAlloc and its relatives, whose memory dies with its context. */
#ifndef FAKECUDA_MEMORY_H
#define FAKECUDA_MEMORY_H

#include "tests/fakecuda/range.h"

void memory_release(struct range *range); /* a misuse while another process has it open */

#endif
