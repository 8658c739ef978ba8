/* What `gpupoolctl ls` shows of channels. */
#pragma once

#include "daemon/channel/channel.h"

int listing_handle(struct channels *channels, struct request *request, const Wire__ChannelName *name,
                   struct error *err);
