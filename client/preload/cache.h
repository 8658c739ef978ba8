/*
 * A cache is memory that the driver keeps for stream-ordered allocations: a pool, or all that one GPU's graphs have.
 * It grows and shrinks at times that no hook sees, so it is counted at the size that the driver gives for it. That is
 * read after each allocation, before each request to the daemon, at a recall, and four times a second.
 *
 * A graph takes its memory when it is launched, and a launch is not hooked. So the cache of graphs counts at least for
 * the most that their allocations have added up to, until cuDeviceGraphMemTrim.
 */
#pragma once

#include "client/preload/charge.h"

struct cache;

/* These give NULL for lack of heap, or if the account is NULL. */
struct cache *cache_of_graphs(struct account *account);
struct cache *cache_add_pool(CUmemoryPool pool, struct account *account); /* unless it is known */

struct cache *cache_find_pool(CUmemoryPool pool);
struct account *cache_account(const struct cache *cache);

/* Destroys the pool. Its memory is counted until the last of its allocations is freed. */
CUresult cache_destroy_pool(CUmemoryPool pool);

/* The part of an allocation that the cache has no spare memory for. */
uint64_t cache_shortfall(const struct cache *cache, uint64_t size);

/* Comes before attempt_next(). Accepts NULL, and then the attempt fails. */
struct attempt cache_begin(struct cache *cache, uint64_t size);

/*
 * Comes after it. Returns false if the allocation has made the cache larger than the job may have. The caller then
 * frees it at once, as it would any other.
 */
bool cache_end(struct cache *cache, const struct attempt *attempt);

void cache_note_free(struct cache *cache, uint64_t size);
void cache_note_graph_trim(struct account *account);

void caches_refresh(void);

/* Has the pools on this GPU give back what they are not using, and says whether there was any. */
bool caches_trim(struct account *account);

/* For the background thread. Returns when to call it again, or NEVER. */
uint64_t caches_poll(uint64_t now);
