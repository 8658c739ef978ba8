/* The daemon knows only those processes of a job that have connected to it. This finds the others in /proc. */
#pragma once

#include "client/ctl/evict/targets.h"

/*
 * Adds each process of the job's user that has the job in its environment, and every descendant of those and of the
 * job's present targets. It never adds this process.
 */
void targets_add_members(struct targets *targets, const Wire__JobInfo *job);
