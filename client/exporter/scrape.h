/*
 * Answers scrapes with the output of `gpupoolctl stats --prometheus`. That runs as a child process, so a daemon that
 * hangs stalls nothing here. Scrapes that arrive while one runs share its answer.
 */
#pragma once

#include <event2/event.h>
#include <event2/http.h>

#include "common/error.h"

struct scraper;

/* `socket` may be NULL, and is borrowed. The gpupoolctl beside this program is used. */
int scraper_new(struct event_base *loop, const char *socket, uint64_t timeout_ms, struct scraper **out,
                struct error *err);
void scraper_free(struct scraper *scraper); /* answers those that wait; accepts NULL */

/* A callback for evhttp_set_cb(). */
void scraper_on_request(struct evhttp_request *request, void *scraper);
