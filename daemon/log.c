#include "daemon/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/text.h"

/* The variable alone proves nothing, as a shell started by systemd passes it on. */
static bool stderr_is_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat file;
    char ours[48];

    if (!stream || fstat(STDERR_FILENO, &file) < 0)
        return false;
    snprintf(ours, sizeof(ours), "%ju:%ju", (uintmax_t)file.st_dev, (uintmax_t)file.st_ino);
    return strcmp(stream, ours) == 0;
}

void log_line(int priority, const char *format, ...)
{
    char text[2048], printable[2 * sizeof(text)];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    text_printable(printable, sizeof(printable), text);

    if (stderr_is_journal())
        fprintf(stderr, "<%d>%s\n", priority, printable);
    else
        fprintf(stderr, "gpupoold: %s%s\n", priority == LOG_WARNING ? "warning: " : "", printable);
}
