#include "tests/bench/report.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

struct report_settings report_settings;

static const char *const goal_names[] = {
    [GOAL_AT_MOST] = "at most",
    [GOAL_AT_LEAST] = "at least",
    [GOAL_TIMES_FASTER] = "times faster",
};

static double ratio_of(const struct figure *figure)
{
    if (!figure->peer)
        return figure->value;
    return figure->goal == GOAL_TIMES_FASTER ? figure->peer_value / figure->value : figure->value / figure->peer_value;
}

static bool is_met(const struct figure *figure)
{
    return figure->goal == GOAL_AT_MOST ? ratio_of(figure) <= figure->target : ratio_of(figure) >= figure->target;
}

static json_t *line_begin(void)
{
    return json_pack("{s:s, s:s}", "benchmark", report_settings.benchmark, "device",
                     report_settings.args.device == GPUPOOL_HOST ? "host" : "gpu");
}

static void line_end(json_t *line)
{
    json_dumpf(line, stdout, JSON_REAL_PRECISION(6));
    json_decref(line);
    putchar('\n');
}

static void print_json(const struct figure *figure, bool rehearsal)
{
    json_t *line = line_begin();

    json_object_set_new(line, "work", json_string(figure->work));
    if (rehearsal) {
        json_object_set_new(line, "rehearsal", json_true());
        line_end(line);
        return;
    }
    json_object_set_new(line, "value", json_real(figure->value));
    json_object_set_new(line, "unit", json_string(figure->unit));
    if (figure->peer) {
        json_object_set_new(line, "peer", json_string(figure->peer));
        json_object_set_new(line, "peer_value", json_real(figure->peer_value));
        json_object_set_new(line, "ratio", json_real(ratio_of(figure)));
    }
    if (figure->goal != GOAL_NONE) {
        json_object_set_new(line, "goal", json_string(goal_names[figure->goal]));
        json_object_set_new(line, "target", json_real(figure->target));
        json_object_set_new(line, "met", json_boolean(is_met(figure)));
    }
    line_end(line);
}

static void print_quantity(double value, const char *unit)
{
    printf(value >= 1000 ? "%.0f%s%s" : "%.4g%s%s", value, *unit ? " " : "", unit);
}

static void print_text(const struct figure *figure, bool rehearsal)
{
    printf("%-10s %-52s ", report_settings.benchmark, figure->work);
    if (rehearsal) {
        puts("rehearsed on the fake driver, which gives no speed");
        return;
    }
    print_quantity(figure->value, figure->unit);
    if (figure->peer) {
        printf(" | %s ", figure->peer);
        print_quantity(figure->peer_value, figure->unit);
        printf(figure->goal == GOAL_TIMES_FASTER ? " | %.1f times faster" : " | ratio %.3f", ratio_of(figure));
    }
    if (figure->goal != GOAL_NONE)
        printf(" | target %s %g: %s", goal_names[figure->goal == GOAL_AT_MOST ? GOAL_AT_MOST : GOAL_AT_LEAST],
               figure->target, is_met(figure) ? "met" : "MISSED");
    putchar('\n');
}

void bench_report(struct figure figure)
{
    bool rehearsal = !figure.not_speed && report_settings.args.device != GPUPOOL_HOST && device_is_fake();

    if (!figure.unit)
        figure.unit = "";
    if (report_settings.json)
        print_json(&figure, rehearsal);
    else
        print_text(&figure, rehearsal);
    fflush(stdout);
}

void bench_fail(const char *format, ...)
{
    va_list args;

    fprintf(stderr, "gpupool-bench %s: ", report_settings.benchmark);
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

void bench_skip(const char *format, ...)
{
    char reason[512];
    va_list args;

    va_start(args, format);
    vsnprintf(reason, sizeof(reason), format, args);
    va_end(args);
    if (report_settings.json) {
        json_t *line = line_begin();

        json_object_set_new(line, "skipped", json_string(reason));
        line_end(line);
    } else {
        printf("%-10s skipped: %s\n", report_settings.benchmark, reason);
    }
    exit(EXIT_SKIPPED);
}
