/* The checks of `doctor`. This process must not be connected, nor have loaded CUDA, while those of trial.c run. */
#pragma once

#include "client/ctl/doctor/report.h"

/* access.c: the socket, and this user's right to it. False if connecting is hopeless. */
bool check_socket(struct report *report, const char *path);

/* machine.c */
void check_descriptors(struct report *report, const Wire__Stats *stats);
void check_restart_store(struct report *report, const Wire__Stats *stats);
void check_compute_mode(struct report *report, const Wire__DeviceStats *gpu);
void check_persistence_mode(struct report *report, const Wire__DeviceStats *gpu);

/* trial.c. `stats` is NULL without a daemon. False if this process can use no GPU. */
bool check_driver(struct report *report, const Wire__Stats *stats);
void check_round_trip(struct report *report, const char *socket, const Wire__Device *device);
