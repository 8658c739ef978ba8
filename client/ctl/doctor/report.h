/* What `doctor` finds: printed as it is found, or gathered as JSON. */
#pragma once

#include "client/ctl/command.h"
#include "client/ctl/output.h"

enum verdict {
    VERDICT_OK,
    VERDICT_WARNING, /* gpupool works, but not in every way */
    VERDICT_FAILED,
};

struct report {
    json_t *checks; /* NULL to print lines */
    unsigned failures;
};

struct check {
    struct report *report;
    const char *name;
    const char *device; /* or NULL */
};

/* Whatever is not VERDICT_OK has a remedy. */
__attribute__((format(printf, 4, 5))) void report_add(struct check check, enum verdict verdict, const char *remedy,
                                                      const char *format, ...);

#define report_ok(check, ...) report_add(check, VERDICT_OK, NULL, __VA_ARGS__)
