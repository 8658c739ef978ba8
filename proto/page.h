/* A page that a client makes and shares with the daemon is a small memfd with these seals. */
#pragma once

#include <fcntl.h>

#define PAGE_SEALS (F_SEAL_SHRINK | F_SEAL_GROW)
