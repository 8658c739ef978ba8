/* The settings of fakecuda.h: the machine's override if there is one, and otherwise the process's environment. */
#include <stdlib.h>
#include <string.h>

#include "tests/fakecuda/call.h"
#include "tests/fakecuda/machine.h"

#define DEFAULT(name, value) [name] = {#name, value}

static const struct {
    const char *variable;
    uint64_t otherwise;
} defaults[FAKECUDA_SETTINGS] = {
    DEFAULT(FAKECUDA_MEMORY_0, UINT64_C(80) << 30),
    DEFAULT(FAKECUDA_MEMORY_1, UINT64_C(80) << 30),
    DEFAULT(FAKECUDA_GRANULARITY, 2 << 20),
    DEFAULT(FAKECUDA_NO_VMM, 0),
    DEFAULT(FAKECUDA_COMPUTE_MODE, 0),
    DEFAULT(FAKECUDA_REFUSE_IPC, 0),
    DEFAULT(FAKECUDA_IPC_ANY_UID, 0),
    DEFAULT(FAKECUDA_PEER_ACCESS, 0),
    DEFAULT(FAKECUDA_NO_READ_ONLY_PIN, 0),
    DEFAULT(FAKECUDA_NO_RDMA, 0),
    DEFAULT(FAKECUDA_NOT_READY, 0),
    DEFAULT(FAKECUDA_MISSING, 0),
    DEFAULT(FAKECUDA_FAILING, 0),
    DEFAULT(FAKECUDA_UNFORGIVING, 0),
    DEFAULT(FAKECUDA_DRIVER_VERSION, 13050),
    DEFAULT(FAKECUDA_FUTURE_ALLOC, 0),
    DEFAULT(FAKECUDA_POOL_CHUNK, 32 << 20),
    DEFAULT(FAKECUDA_NVML_RESERVED, 0),
};

static uint64_t settings[FAKECUDA_SETTINGS];
static bool has_read_environment;

static uint64_t number_from(const char *variable, uint64_t otherwise)
{
    const char *text = getenv(variable);
    if (!text || !*text)
        return otherwise;
    static const char units[] = "KMG";
    char *end = NULL;
    uint64_t value = strtoull(text, &end, 10);
    const char *unit = *end ? strchr(units, *end) : NULL;
    if (end == text || (*end && (!unit || end[1])))
        fatal("%s=%s is not a number such as 1, 4096, 512M or 80G", variable, text);
    return unit ? value << (10 * (unit - units + 1)) : value;
}

static uint64_t from_environment(enum fakecuda_setting which)
{
    uint64_t otherwise = defaults[which].otherwise;
    if (which == FAKECUDA_MEMORY_0 || which == FAKECUDA_MEMORY_1)
        otherwise = number_from("FAKECUDA_MEMORY", otherwise);
    return number_from(defaults[which].variable, otherwise);
}

void settings_read_environment(void)
{
    for (unsigned which = 0; which < FAKECUDA_SETTINGS; which++)
        settings[which] = from_environment(which);
    has_read_environment = true;
}

uint64_t setting(enum fakecuda_setting which)
{
    uint64_t override = machine ? machine->overrides[which] : 0;
    if (override)
        return override - 1;
    return has_read_environment ? settings[which] : from_environment(which);
}
