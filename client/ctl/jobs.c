#include "client/ctl/jobs.h"

#include <inttypes.h>
#include <strings.h>

#include "client/ctl/tenants.h"

/* A label may be copied from a table or from the JSON, where some of its bytes are shown as \xNN. */
static bool has_label(const Wire__JobInfo *job, const char *typed)
{
    char shown[4 * PROTOCOL_MAX_TEXT + 1];

    return strcmp(job->label, typed) == 0 || strcmp(text_printable(shown, sizeof(shown), job->label), typed) == 0;
}

static bool has_name(const Wire__JobInfo *job, const char *typed)
{
    struct error ignored;
    uint64_t pid;

    return has_label(job, typed) || strcasecmp(job_id_text(job->id).chars, typed) == 0 ||
           (parse_count(typed, INT32_MAX, &pid, &ignored) == 0 && job_is_run_by(job, pid));
}

static bool has_id_starting(const Wire__JobInfo *job, const char *typed)
{
    return *typed && strncasecmp(job_id_text(job->id).chars, typed, strlen(typed)) == 0;
}

int job_find(const Wire__Clients *clients, const char *typed, bool is_admin, const Wire__JobInfo **out,
             struct error *err)
{
    /* Names come first, or a label such as "a" would fit a stranger's random id now and then. */
    static bool (*const ways[])(const Wire__JobInfo *job, const char *typed) = {has_name, has_id_starting};

    for (size_t way = 0; way < ARRAY_SIZE(ways); way++) {
        const Wire__JobInfo *found = NULL;
        size_t count = 0;

        error_format(err, "\"%s\" fits several jobs; give the id of one:", typed);
        for (size_t i = 0; i < clients->n_jobs; i++) {
            if (!ways[way](clients->jobs[i], typed))
                continue;
            found = clients->jobs[i];
            error_append(err, "%s %s (%s, %s, pid %u)", count++ ? "," : "", job_id_text(found->id).chars, found->label,
                         user_text(found->uid).chars, found->pid);
        }
        if (count > 1)
            return error_with_status(err, GPUPOOL_E_INVALID);
        if (found) {
            *out = found;
            return 0;
        }
    }
    return error_set(err, GPUPOOL_E_NOT_FOUND,
                     "no job%s has the label, pid or id \"%s\"; `gpupoolctl clients` lists them",
                     is_admin ? "" : " of yours", typed);
}

/* NULL if the client belongs to none. */
static const Wire__JobInfo *job_of(const Wire__Clients *clients, const Wire__Client *client)
{
    for (size_t i = 0; client->job != 0 && i < clients->n_jobs; i++)
        if (clients->jobs[i]->id == client->job && clients->jobs[i]->uid == client->uid)
            return clients->jobs[i];
    return NULL;
}

bool client_is_runner(const Wire__Clients *clients, const Wire__Client *client)
{
    const Wire__JobInfo *job = job_of(clients, client);

    return job && job_is_run_by(job, client->pid);
}

const Wire__JobUsage *job_usage_on(const Wire__JobInfo *job, const char *device)
{
    for (size_t i = 0; i < job->n_usage; i++)
        if (strcmp(job->usage[i]->device, device) == 0)
            return job->usage[i];
    return NULL;
}

static bool is_in_line(const Wire__JobInfo *job)
{
    for (size_t i = 0; i < job->n_usage; i++)
        if (job->usage[i]->waiting_bytes > 0)
            return true;
    return false;
}

const char *job_state_name(const Wire__JobInfo *job)
{
    return job->queued ? "queued" : is_in_line(job) ? "waiting" : "running";
}

struct text job_id_text(uint64_t id)
{
    struct text text;

    snprintf(text.chars, sizeof(text.chars), "%016" PRIx64, id);
    return text;
}

struct text job_short_id_text(uint64_t id)
{
    struct text text = job_id_text(id);

    text.chars[8] = '\0';
    return text;
}

static double percent_of(const Wire__SizeSpec *share)
{
    return 100 * (double)share->value / (double)WHOLE_SHARE;
}

struct text job_max_size_text(const Wire__JobInfo *job)
{
    struct text text = {"-"};

    if (job->max_size && job->max_size->is_share)
        snprintf(text.chars, sizeof(text.chars), "%g%%", percent_of(job->max_size));
    else if (job->max_size)
        text = size_text(job->max_size->value);
    return text;
}

struct job_name job_name(const Wire__JobInfo *job)
{
    struct job_name name;

    snprintf(name.chars, sizeof(name.chars), "job %.8s (%.*s, %s)", job_id_text(job->id).chars, PROTOCOL_MAX_TEXT,
             job->label, user_text(job->uid).chars);
    return name;
}

static json_t *usage_json(const Wire__JobUsage *usage)
{
    json_t *object = json_object();

    json_set_text(object, "name", usage->device);
    json_set_number(object, "used_bytes", usage->used_bytes);
    json_set_number(object, "peak_bytes", usage->peak_bytes);
    json_set_number(object, "held_bytes", usage->held_bytes);
    json_set_number(object, "limit_bytes", usage->limit);
    json_set_number(object, "reserved_bytes", usage->reserved_bytes);
    json_set_number(object, "waiting_bytes", usage->waiting_bytes);
    return object;
}

json_t *job_json(const Wire__JobInfo *job)
{
    const Wire__SizeSpec *limit = job->max_size;
    json_t *object = json_object();

    json_set_id(object, "id", job->id);
    json_set_number(object, "uid", job->uid);
    json_set_text(object, "user", user_text(job->uid).chars);
    json_set(object, "pid", job->pid ? json_integer(job->pid) : json_null());
    json_set_text(object, "label", job->label);
    json_set_text(object, "command", job->command);
    json_set_number(object, "age_ms", job->age_ms);
    json_set_text(object, "state", job_state_name(job));
    json_set(object, "max_size_bytes",
             limit && !limit->is_share ? json_integer((json_int_t)limit->value) : json_null());
    json_set(object, "max_size_percent", limit && limit->is_share ? json_real(percent_of(limit)) : json_null());
    json_set_number(object, "refusals", job->refusals);
    json_set_text(object, "last_refusal", job->refusals ? job->last_refusal : NULL);
    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < job->n_usage; i++)
        json_push(devices, usage_json(job->usage[i]));
    return object;
}

static size_t count_rows(const Wire__JobInfo *job)
{
    return max_u64(job->n_usage, 1);
}

size_t jobs_count_rows(const Wire__Clients *clients)
{
    size_t rows = 0;

    for (size_t i = 0; i < clients->n_jobs; i++)
        rows += count_rows(clients->jobs[i]);
    return rows;
}

static void add_size_or_dash(struct table *table, uint64_t bytes)
{
    table_cell(table, "%s", bytes ? size_text(bytes).chars : "-");
}

static void add_row(struct table *table, const Wire__JobInfo *job, size_t row, bool full, bool shows_waits)
{
    static const Wire__JobUsage unused = WIRE__JOB_USAGE__INIT;
    const Wire__JobUsage *usage = job->n_usage > 0 ? job->usage[row] : &unused;

    table_cell(table, "%s", job_short_id_text(job->id).chars);
    if (job->pid)
        table_cell(table, "%u", job->pid);
    else
        table_cell(table, "-");
    table_cell(table, "%s", user_text(job->uid).chars);
    if (full)
        table_cell(table, "%s", age_text(job->age_ms).chars);
    table_cell(table, "%s", job_state_name(job));
    table_cell(table, "%s", job->n_usage > 0 ? usage->device : "-");
    add_size_or_dash(table, usage->used_bytes);
    add_size_or_dash(table, usage->peak_bytes);
    table_cell(table, "%s",
               (job->max_size && job->n_usage > 0 ? size_text(usage->limit) : job_max_size_text(job)).chars);
    add_size_or_dash(table, usage->reserved_bytes);
    if (shows_waits)
        add_size_or_dash(table, usage->waiting_bytes);
    table_cell(table, "%s", job->label);
    if (full)
        table_cell(table, "%s", job->command);
}

struct table jobs_table(const Wire__Clients *clients, size_t n_rows, bool full)
{
    struct table table = table_new(full ? "JOB,>PID,USER,>AGE,STATE,DEVICE,>USED,>PEAK,>LIMIT,>RESERVED"
                                        : "JOB,>PID,USER,STATE,DEVICE,>USED,>PEAK,>LIMIT,>RESERVED");
    bool shows_waits = false;

    for (size_t i = 0; i < clients->n_jobs; i++)
        shows_waits |= is_in_line(clients->jobs[i]);
    if (shows_waits)
        table_add_column(&table, ">WANTS");
    table_add_column(&table, full ? "LABEL" : "~LABEL");
    if (full)
        table_add_column(&table, "~COMMAND");
    for (size_t i = 0; i < clients->n_jobs; i++)
        for (size_t row = 0; row < count_rows(clients->jobs[i]) && n_rows > 0; row++, n_rows--)
            add_row(&table, clients->jobs[i], row, full, shows_waits);
    return table;
}
