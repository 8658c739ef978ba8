#pragma once

#include "tests/compat/ids.h"

/*
 * Names the first field that the recorded message has and the actual one lacks or contradicts, or returns NULL. The
 * actual one may say more. Fields that depend on the machine or the time are passed over, and ids are learnt.
 */
const char *first_difference(struct ids *ids, const ProtobufCMessage *recorded, const ProtobufCMessage *actual);
