/* How a stream ends for a consumer: when all its producers have finished, or when one aborts. */
#pragma once

#include "client/lib/channel/consumer_state.h"

/* This and the next three run within a scan. */
bool ending_all_have_finished(const gpupool_consumer *consumer, uint64_t readable);

/*
 * Sets is_aborted, if the abort with this number ends this consumer's stream. The consumer must know every producer.
 * False if there was no such abort.
 */
bool ending_note_abort(gpupool_consumer *consumer, uint64_t readable, uint32_t number);

/* After that, in place of board_take(): a cell that had been sent by then, or one that has gone back to the queue. */
enum board_result ending_take(struct source *source, struct board_taken *out);

/* For when the end has come and there is nothing to take: whether a queue's cell that another holds may come back. */
bool ending_may_get_more(gpupool_consumer *consumer, uint64_t readable);

/* Gives GPUPOOL_E_CLOSED or GPUPOOL_E_ABORTED. Not within a scan. */
int ending_report(gpupool_consumer *consumer);
