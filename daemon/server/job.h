/* The requests of jobs. Limits and figures are handled here, and the rest by account.h and pledge.h. */
#pragma once

#include "daemon/core/budget.h"
#include "daemon/server/server.h"

int job_handle(struct request *request, struct error *err);

/* The budget of the asker's job on a GPU, which is made if need be. */
int job_find_budget(const struct request *request, ProtobufCBinaryData uuid, struct budget **out, struct error *err);

void job_send_event(struct session *session, Wire__JobEvent *body);

/* Tells a session its job's present limit. */
void job_send_terms(struct session *session);

/* See core_hooks.job_revised. */
void job_announce_terms(struct job *job);
