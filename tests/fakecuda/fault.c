#include "tests/fakecuda/fault.h"

#include <stdlib.h>
#include <string.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/context.h"
#include "tests/fakecuda/queue.h"

static struct fault own_faults[MAX_FAULTS];
static unsigned own_fault_count;
static _Thread_local bool is_shielded;

void fakecuda_shield(int shielded)
{
    is_shielded = shielded;
}

static bool only_gives_back(int call)
{
    static const char *const verbs[] = {"Free",       "Release", "Destroy", "Unmap", "Close",
                                        "Unregister", "Trim",    "Detach",  "Push",  "Pop"};
    for (size_t i = 0; i < sizeof(verbs) / sizeof(*verbs); i++) {
        if (strstr(call_name_at(call), verbs[i]))
            return true;
    }
    return false;
}

void fault_init(struct fault *fault, const struct fakecuda_fault *wanted)
{
    *fault = (struct fault){
        .pid = wanted->pid == FAKECUDA_SELF ? machine_self()->pid : wanted->pid,
        .call = wanted->call ? call_index(wanted->call) : -1,
        .nth = wanted->nth,
        .onward = wanted->onward,
        .delay_ms = wanted->delay_ms,
        .gently = wanted->gently,
        .sticky = wanted->sticky,
        .error = wanted->error,
    };
}

static void parse_field(struct fakecuda_fault *fault, char *field)
{
    const char *key = strsep(&field, "=");
    char *end = NULL;
    unsigned value = field ? (unsigned)strtoul(field, &end, 10) : 0;
    if (end == field || *end)
        fatal("FAKECUDA_FAULTS: %s needs a number", key);
    if (strcmp(key, "nth") == 0)
        fault->nth = value;
    else if (strcmp(key, "onward") == 0)
        fault->onward = value;
    else if (strcmp(key, "error") == 0)
        fault->error = (int)value;
    else if (strcmp(key, "delay_ms") == 0)
        fault->delay_ms = value;
    else if (strcmp(key, "sticky") == 0)
        fault->sticky = value;
    else
        fatal("FAKECUDA_FAULTS: %s is not nth, onward, error, sticky or delay_ms", key);
}

static void read_environment(void)
{
    const char *text = getenv("FAKECUDA_FAULTS");
    char *copy = text && *text ? strdup(text) : NULL;
    for (char *rest = copy; rest;) {
        char *fields = strsep(&rest, ",");
        const char *call = strsep(&fields, ":");
        struct fakecuda_fault fault = {.pid = FAKECUDA_EVERYONE, .call = strcmp(call, "any") == 0 ? NULL : call};
        while (fields)
            parse_field(&fault, strsep(&fields, ":"));
        if (own_fault_count == MAX_FAULTS)
            fatal("FAKECUDA_FAULTS has more than %d faults", MAX_FAULTS);
        fault_init(&own_faults[own_fault_count++], &fault);
    }
    free(copy);
}

static void strike_with(struct fault *faults, unsigned count, int call, int *error, unsigned *delay_ms)
{
    for (struct fault *fault = faults; fault < faults + count; fault++) {
        if ((fault->call != -1 && fault->call != call) || (fault->gently && only_gives_back(call)))
            continue;
        if (fault->pid != FAKECUDA_EVERYONE && fault->pid != machine_self()->pid)
            continue;
        uint64_t seen = ++fault->seen;
        if (fault->nth != 0 && seen != fault->nth && !(fault->onward && seen > fault->nth))
            continue;
        machine->faults_struck++;
        if (fault->gently && fault->onward)
            queue_finish_all_of(NULL);
        *delay_ms += fault->delay_ms;
        if (fault->error)
            *error = fault->error;
        if (fault->sticky && context_current()) {
            context_current()->sticky_error = (CUresult)fault->error;
            queue_finish_all_of(context_current());
        }
    }
}

int fault_strike(int call, unsigned *delay_ms)
{
    static bool has_read_environment;
    if (!has_read_environment)
        read_environment();
    has_read_environment = true;

    if (is_shielded)
        return 0;
    int error = 0;
    strike_with(own_faults, own_fault_count, call, &error, delay_ms);
    strike_with(machine->faults, machine->fault_count, call, &error, delay_ms);
    return error;
}
