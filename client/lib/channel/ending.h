/* How a stream ends for a consumer: when all its producers have finished, or when one aborts. Only within a scan. */
#pragma once

#include "client/lib/channel/consumer_state.h"

bool ending_all_have_finished(const gpupool_consumer *consumer, uint64_t readable);

/*
 * Sets is_aborted, if the abort with this number ends this consumer's stream. The consumer must know every producer.
 * False if there was no such abort.
 */
bool ending_note_abort(gpupool_consumer *consumer, uint64_t readable, uint32_t number);

/* After that: the ports that may still have a cell from before the abort. */
uint64_t ending_to_drain(const gpupool_consumer *consumer, uint64_t readable);

/* For when the end has come and there is nothing to take: whether a queue's cell that another holds may come back. */
bool ending_may_get_more(gpupool_consumer *consumer, uint64_t readable);

/* Gives GPUPOOL_E_CLOSED or GPUPOOL_E_ABORTED. Not within a scan. */
int ending_report(gpupool_consumer *consumer);
