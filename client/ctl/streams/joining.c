#include "client/ctl/streams/joining.h"

#include "client/ctl/run/program.h"
#include "client/ctl/streams/signals.h"

int joining_read_options(const struct invocation *ctl, gpupool_channel_options *out, struct error *err)
{
    const char *group = option_value(ctl, "group"), *mode = option_value(ctl, "mode");

    *out = (gpupool_channel_options){.struct_size = sizeof(*out), .group = group, .mode = group ? 0640 : 0};
    int rc = refuse_empty_values(ctl, err);
    return rc == 0 && mode ? parse_mode(mode, &out->mode, err) : rc;
}

int joining_connect(struct invocation *ctl, int fd, struct error *err)
{
    allow_ending_signals();
    int rc = ctl_connect(ctl, err);
    return rc != 0 ? rc : signals_catch(ctl->pool, fd, err);
}
