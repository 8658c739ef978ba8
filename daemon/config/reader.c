/*
 * inih splits keys from values. It gets its lines through next_line(), because left alone it would cut long lines and
 * headings in silence, take an indented line for the rest of the one before, and never mention an empty section.
 */
#include "daemon/config/reader.h"

#include <ini.h>
#include <string.h>

#include "common/text.h"

#define SPACES " \t\r"
#define BOM "\xef\xbb\xbf"

enum {
    MAX_LINE = 4096,   /* bytes, with the comment */
    MAX_SETTING = 190, /* bytes, without it: what inih's buffer holds */
};

struct reader {
    FILE *file;
    const struct config_visitor *visitor;
    unsigned line;
    bool expects_key; /* inih has the current line, and has not called back */
    int status;
    struct error *err;
};

void config_blame(struct error *err, const char *place, unsigned line)
{
    struct error raw;

    if (line)
        error_format(&raw, "%s:%u: %s", place, line, err->text);
    else
        error_format(&raw, "%s: %s", place, err->text);
    text_printable(err->text, sizeof(err->text), raw.text);
}

static char *trim(char *text)
{
    text += strspn(text, SPACES);
    for (size_t n = strlen(text); n > 0 && strchr(SPACES, text[n - 1]); n--)
        text[n - 1] = '\0';
    return text;
}

static char *without_comment(char *line)
{
    for (char *c = line; *c; c++) {
        if (strchr("#;", *c) && (c == line || strchr(SPACES "]", c[-1]))) {
            *c = '\0';
            break;
        }
    }
    return trim(line);
}

static int read_line(FILE *file, char line[MAX_LINE + 1], struct error *err)
{
    size_t n = 0;

    for (int c; (c = getc(file)) != EOF && c != '\n'; line[n++] = (char)c) {
        if (c == '\0')
            return error_set(err, GPUPOOL_E_INVALID,
                             "the file has a NUL byte, so it is UTF-16 or not text; save it as UTF-8");
        if (n > 0 && line[n - 1] == '\r' && c != '\r')
            return error_set(err, GPUPOOL_E_INVALID, "a line ends in a lone CR; save the file with LF or CRLF");
        if (n == MAX_LINE)
            return error_set(err, GPUPOOL_E_INVALID, "the line is longer than %d bytes", MAX_LINE);
    }
    line[n] = '\0';
    return ferror(file) ? error_set(err, GPUPOOL_E_INVALID, "cannot read the file: %m") : 0;
}

static int visit_heading(struct reader *reader, char *text)
{
    char *end = strchr(text, ']');

    if (!end || end[1])
        return error_set(reader->err, GPUPOOL_E_INVALID,
                         "a heading is a name in brackets on a line of its own, like [daemon]");
    *end = '\0';
    return reader->visitor->section(reader->visitor->arg, reader->line, trim(text + 1), reader->err);
}

/* Leaves `setting` empty unless the line should be a key and a value. */
static int take_line(struct reader *reader, char *setting, size_t size)
{
    char line[MAX_LINE + 1] = "";

    reader->line++;
    int rc = read_line(reader->file, line, reader->err);
    if (rc != 0)
        return rc;
    char *text = without_comment(strncmp(line, BOM, strlen(BOM)) == 0 ? line + strlen(BOM) : line);
    *setting = '\0';
    if (*text == '[')
        return visit_heading(reader, text);
    if (strlen(text) > MAX_SETTING)
        return error_set(reader->err, GPUPOOL_E_INVALID, "the setting has %zu bytes, and the most is %d", strlen(text),
                         MAX_SETTING);
    snprintf(setting, size, "%.*s", MAX_SETTING, text);
    reader->expects_key = *text != '\0';
    return 0;
}

static char *next_line(char *out, int size, void *arg)
{
    struct reader *reader = arg;

    if (reader->status == 0 && reader->expects_key)
        reader->status = error_set(reader->err, GPUPOOL_E_INVALID, "expected KEY = VALUE, a [section] or a # comment");
    if (reader->status != 0 || feof(reader->file))
        return NULL;
    reader->status = take_line(reader, out, (size_t)size);
    return reader->status == 0 ? out : NULL;
}

static int on_key(void *arg, const char *section, const char *key, const char *value)
{
    struct reader *reader = arg;
    char bare[MAX_SETTING + 1];
    int length = (int)strlen(value);
    int quoted = length >= 2 && strchr("\"'", value[0]) && value[length - 1] == value[0];

    (void)section;
    snprintf(bare, sizeof(bare), "%.*s", length - 2 * quoted, value + quoted);
    reader->expects_key = false;
    reader->status = reader->visitor->key(reader->visitor->arg, reader->line, key, trim(bare), reader->err);
    return reader->status == 0;
}

int config_read(FILE *file, const char *path, const struct config_visitor *visitor, struct error *err)
{
    struct reader reader = {.file = file, .visitor = visitor, .err = err};

    if (ini_parse_stream(next_line, &reader, on_key, &reader) != 0 && reader.status == 0)
        reader.status = error_set(err, GPUPOOL_E_INVALID, "cannot parse the file");
    if (reader.status != 0)
        config_blame(err, path, reader.line);
    return reader.status;
}
