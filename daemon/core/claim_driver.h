/*
 * How much the driver has for a claim. Programs outside the pool, and CUDA contexts, may leave less than the cap.
 *
 * Usually the daemon learns that by being refused a node. But a job allocates for itself, and a reservation is free
 * memory that nobody else may take. So the daemon *checks* what is free before it grants a reservation, before it lets
 * a job that the driver has refused try again, and before it grants anything while another job has a reservation.
 */
#pragma once

#include "daemon/core/claim_step.h"

/*
 * Returns false while it is checking, which ends in another pass. Otherwise *room is the most that the claim may take,
 * and if that is too little, claim->err says why.
 */
bool claim_check_driver(struct claim *claim, uint64_t credit, uint64_t *room);

/* For a waiter that the driver has just refused. Its turns depend on claim->capacity, which this sets by and by. */
void claim_measure_capacity(struct claim *claim);

/* The driver does not say by how much it is short. Returns false while this measures it, which ends in another pass. */
bool claim_measure_shortage(struct claim *claim, uint64_t *out);

/* For a claim that the driver has refused: whether its job has so much that it would not fit if all others left. */
bool claim_is_in_its_own_way(const struct claim *claim);
