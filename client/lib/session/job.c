#include "client/lib/session/job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

bool job_read_environment(struct job_setting *out)
{
    const char *text = getenv(JOB_VARIABLE);
    struct job_setting setting = {0};
    struct job_terms *terms = &setting.terms;
    int is_share, uses_pool, length = 0;

    if (!text)
        return false;
    // NOLINTNEXTLINE(cert-err34-c): job_write_environment() wrote these numbers
    int n_read = sscanf(text, "%" SCNx64 ":%" SCNu64 ":%d:%" SCNu64 ":%" SCNd64 ":%d:%n", &terms->id,
                        &terms->max_size.value, &is_share, &terms->started_ns, &setting.wait_ms, &uses_pool, &length);
    if (n_read != 6 || length == 0 || terms->id == 0)
        return false;
    terms->max_size.is_share = is_share;
    setting.uses_pool = uses_pool;
    snprintf(setting.socket, sizeof(setting.socket), "%s", text + length);
    *out = setting;
    return true;
}

int job_write_environment(const struct job_setting *setting, struct error *err)
{
    const struct job_terms *terms = &setting->terms;
    char text[128 + sizeof(setting->socket)];

    snprintf(text, sizeof(text), "%016" PRIx64 ":%" PRIu64 ":%d:%" PRIu64 ":%" PRId64 ":%d:%s", terms->id,
             terms->max_size.value, terms->max_size.is_share, terms->started_ns, setting->wait_ms, setting->uses_pool,
             setting->socket);
    return setenv(JOB_VARIABLE, text, true) == 0 ? 0 : error_no_heap(err);
}
