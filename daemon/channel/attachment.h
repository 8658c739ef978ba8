/* An attachment is a consumer's hold on the cells of one producer, for as long as it has them mapped. */
#pragma once

#include "daemon/channel/channel.h"

int attachment_handle(struct request *request, const Wire__ChannelAttach *attach, struct error *err);

/* Its consumer's record may come later: call attachments_link() after the last. */
bool attachment_restore(struct channels *channels, struct channel *channel, const Wire__ChannelAttachmentRecord *record,
                        struct session *session, uint64_t hold, ledger_slot slot);
void attachments_link(struct channels *channels);
