#include "tests/bench/driver_calls.h"

#include <stdio.h>

#include "tests/bench/report.h"

static const char *const state_calls[] = {
    "cuCtxGetCurrent",
    "cuCtxGetDevice",
    "cuCtxGetId",
    "cuCtxPopCurrent",
    "cuCtxPushCurrent",
    "cuCtxSetCurrent",
    "cuDevicePrimaryCtxGetState",
    "cuStreamGetCtx",
    "cuStreamGetFlags",
    "cuStreamGetId",
    "cuStreamIsCapturing",
    "cuThreadExchangeStreamCaptureMode",
};

bool driver_calls_are_counted(void)
{
    return report_settings.args.device != GPUPOOL_HOST && device_is_fake();
}

struct driver_calls driver_calls_of(pid_t pid)
{
    struct driver_calls calls = {0};

    if (!driver_calls_are_counted())
        return calls;
    for (size_t i = 0; i < ARRAY_SIZE(state_calls); i++)
        calls.state += fake_calls(pid, state_calls[i]);
    calls.work = fake_calls(pid, NULL) - calls.state;
    return calls;
}

struct driver_calls driver_calls_since(pid_t pid, struct driver_calls before)
{
    struct driver_calls now = driver_calls_of(pid);

    /* The counts are read one by one, so a call that another thread makes meanwhile may land in the wrong sum. */
    return (struct driver_calls){excess(now.state, before.state), excess(now.work, before.work)};
}

static void report_count(const char *work, const char *kind, double count)
{
    char text[256];

    snprintf(text, sizeof(text), "%s: driver calls %s", work, kind);
    bench_report((struct figure){.work = text, .value = count, .unit = "per operation", .not_speed = true});
}

void driver_calls_report(const char *work, struct driver_calls calls, double operations)
{
    if (!driver_calls_are_counted())
        return;
    report_count(work, "that do work", (double)calls.work / operations);
    report_count(work, "for state or ids", (double)calls.state / operations);
}
