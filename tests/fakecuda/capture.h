/* Stream capture: what it forbids, and which streams take part in it. */
#ifndef FAKECUDA_CAPTURE_H
#define FAKECUDA_CAPTURE_H

#include "tests/fakecuda/stream.h"

/* Each of these spoils the captures that make it fail. */
CUresult capture_check_unsafe_call(void);
CUresult capture_check_context_wait(const struct context *context);
CUresult capture_check_stream(const struct stream *stream);
CUresult capture_forbid(const struct stream *stream);
CUresult capture_check_event(uint64_t capture_id); /* for an event last recorded in that capture; 0 for none */

uint64_t capture_id(const struct capture *capture);
struct graph *capture_graph(const struct capture *capture);
CUresult capture_join(struct stream *stream, uint64_t capture_id);
void capture_abandon(struct stream *stream);

#endif
