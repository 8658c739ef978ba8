#include "client/ctl/run/request.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/random.h>
#include <unistd.h>

#include "client/ctl/output.h"

static int read_sizes(const struct invocation *ctl, struct run_request *request, struct error *err)
{
    const char *max_size = option_value(ctl, "max-size"), *reserve = option_value(ctl, "reserve");
    struct size_spec *limit = &request->job.terms.max_size;

    *limit = NO_SIZE_LIMIT;
    if ((max_size && parse_size_limit(max_size, limit, err) != 0) ||
        (reserve && parse_size_limit(reserve, &request->reserve, err) != 0))
        return WRONG_USAGE;
    /* Bytes and a share can be compared only once the GPU is known. */
    if (request->reserve.is_share == limit->is_share && request->reserve.value > limit->value)
        return usage_error(err, "--reserve %s is more than --max-size %s lets the job use", reserve, max_size);
    return 0;
}

static int read_wait(const char *text, struct run_request *request, struct error *err)
{
    uint64_t ms;

    request->reserve_wait_ms = -1;
    if (!text)
        return 0;
    if (strcasecmp(text, "forever") == 0) {
        request->job.wait_ms = -1;
    } else if (parse_time_ms(text, &ms, err) == 0) {
        request->job.wait_ms = request->reserve_wait_ms = (int64_t)ms;
    } else {
        error_append(err, "; --wait also takes forever");
        return WRONG_USAGE;
    }
    return 0;
}

static int add_device(const char *text, struct run_request *request, struct error *err)
{
    if (request->n_devices == MAX_GPUS)
        return usage_error(err, "--device takes at most %d GPUs", MAX_GPUS);

    struct device_spec *device = &request->devices[request->n_devices++];
    if (parse_device(text, device, err) != 0)
        return WRONG_USAGE;
    if (strcmp(device->name, "host") == 0)
        return usage_error(err, "--device takes GPUs, such as cuda:0; a job has no limit on host memory");
    return 0;
}

static int read_devices(const char *list, struct run_request *request, struct error *err)
{
    char *copy = list ? must(strdup(list)) : NULL;
    int rc = 0;

    for (char *rest = copy; rc == 0 && rest;)
        rc = add_device(strsep(&rest, ","), request, err);
    free(copy);
    return rc;
}

static int read_names(const char *label, struct run_request *request, struct error *err)
{
    const char *slash = strrchr(request->argv[0], '/');
    size_t length = 0;

    if (label && (!*label || strlen(label) > PROTOCOL_MAX_TEXT))
        return usage_error(err, "--label needs from 1 to %d bytes", PROTOCOL_MAX_TEXT);
    request->label = label ? label : slash ? slash + 1 : request->argv[0];
    for (char **word = request->argv; *word && length < sizeof(request->command); word++)
        length += (size_t)snprintf(request->command + length, sizeof(request->command) - length, "%s%s",
                                   word == request->argv ? "" : " ", *word);
    return 0;
}

/* The job's processes may change their working directory before they connect. */
static int read_socket(const char *path, struct job_setting *job, struct error *err)
{
    char *folder = *path == '/' ? NULL : getcwd(NULL, 0);

    if (*path != '/' && !folder)
        return error_errno(err, "cannot find the working directory, where the socket %s is", path);
    int length = snprintf(job->socket, sizeof(job->socket), "%s%s%s", folder ? folder : "", folder ? "/" : "", path);
    free(folder);
    if ((size_t)length >= sizeof(job->socket))
        return error_set(err, GPUPOOL_E_INVALID,
                         "the full path of the socket %s has %d bytes, and the limit is %zu; use a shorter one", path,
                         length, sizeof(job->socket) - 1);
    return 0;
}

int run_request_read(const struct invocation *ctl, struct run_request *out, struct error *err)
{
    struct job_terms *terms = &out->job.terms;

    *out = (struct run_request){.argv = ctl->args, .job.uses_pool = option_given(ctl, "pool")};
    int rc = read_sizes(ctl, out, err);
    if (rc == 0)
        rc = read_wait(option_value(ctl, "wait"), out, err);
    if (rc == 0)
        rc = read_devices(option_value(ctl, "device"), out, err);
    if (rc == 0)
        rc = read_names(option_value(ctl, "label"), out, err);
    if (rc == 0)
        rc = read_socket(ctl->socket, &out->job, err);
    while (rc == 0 && terms->id == 0)
        if (getrandom(&terms->id, sizeof(terms->id), 0) < 0)
            rc = error_errno(err, "cannot make a random id for the job");
    terms->started_ns = now_ns();
    return rc;
}
