/* The requests that ask how much room a device has, and that give idle memory back to the driver. */
#pragma once

#include "daemon/server/server.h"

int room_handle_mem_info(struct request *request, struct error *err);
int room_handle_reclaim(struct request *request, struct error *err);
