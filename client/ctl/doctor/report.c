#include "client/ctl/doctor/report.h"

#include <stdarg.h>

void report_add(struct check check, enum verdict verdict, const char *remedy, const char *format, ...)
{
    static const char *const names[] = {"ok", "warning", "failed"};
    char message[2048];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof(message), format, args);
    va_end(args);
    check.report->failures += verdict == VERDICT_FAILED;

    if (!check.report->checks) {
        print_line(stdout, "%-8s %s%s%s: %s", names[verdict], check.name, check.device ? " on " : "",
                   check.device ? check.device : "", message);
        if (remedy)
            print_line(stdout, "%-8s remedy: %s", "", remedy);
        fflush(stdout);
        return;
    }
    json_t *object = json_object();
    json_set_text(object, "name", check.name);
    json_set_text(object, "device", check.device);
    json_set_text(object, "result", names[verdict]);
    json_set_text(object, "message", message);
    json_set_text(object, "remedy", remedy);
    json_push(check.report->checks, object);
}
