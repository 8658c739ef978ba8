#include <getopt.h>
#include <locale.h>
#include <stdlib.h>

#include "client/ctl/commands.h"
#include "client/ctl/output.h"
#include "client/ctl/tenants.h"

enum {
    EXIT_USAGE = 2,
    /* What getopt_long() returns, clear of any character. */
    FLAG_SOCKET = 256,
    FLAG_VERSION,
    FLAG_OF_COMMAND,
};

static const struct command *const commands[] = {
    &stats_command, &clients_command, &top_command, &release_command, &evict_command,   &doctor_command,
    &run_command,   &limit_command,   &cdi_command, &load_command,    &ls_command,      &cat_command,
    &save_command,  &spill_command,   &rm_command,  &send_command,    &receive_command,
};

static void print_entry(const char *dashes, const char *name, const char *value, const char *help)
{
    char left[64];

    snprintf(left, sizeof(left), "%s%s %s", dashes, name, value ? value : "");
    printf("  %-20s %s\n", left, help);
}

static void print_common_options(void)
{
    print_entry("--", "socket", "PATH", "default: $GPUPOOL_SOCKET, else " GPUPOOL_DEFAULT_SOCKET);
    print_entry("-h, --", "help", NULL, "print this help");
}

static void print_overview(void)
{
    puts("Usage: gpupoolctl [--socket PATH] COMMAND [OPTION...]\n\n"
         "Inspect and control gpupoold, which pools GPU memory between processes.\n\nCommands:");
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++)
        print_entry("", commands[i]->name, commands[i]->arguments, commands[i]->summary);
    puts("\nOptions:");
    print_common_options();
    print_entry("--", "version", NULL, "print the version");
    puts("\n`gpupoolctl COMMAND --help` describes a command.\n"
         "Exit status: 0, 1 for a failure, 2 for wrong usage. run ends as its program does.");
}

static void print_help(const struct command *command)
{
    if (!command) {
        print_overview();
        return;
    }
    printf("Usage: gpupoolctl %s [OPTION...]%s%s\n\n", command->name, command->arguments ? " " : "",
           command->arguments ? command->arguments : "");
    if (command->details)
        printf("%s\nOptions:\n", command->details);
    else
        printf("%s\n\nOptions:\n", command->summary);
    for (size_t i = 0; i < MAX_OPTIONS && command->options[i].name; i++)
        print_entry("--", command->options[i].name, command->options[i].value, command->options[i].help);
    print_common_options();
}

static int find_command(const char *name, const struct command **out, struct error *err)
{
    for (size_t i = 0; i < ARRAY_SIZE(commands); i++) {
        if (strcmp(commands[i]->name, name) == 0) {
            *out = commands[i];
            return 0;
        }
    }
    return usage_error(err, "unknown command \"%s\"", name);
}

struct info_options {
    bool help, version;
};

static int wrong_option(int flag, const char *word, struct error *err)
{
    if (flag == ':')
        return usage_error(err, "%s needs a value", word);
    if (optopt >= FLAG_SOCKET)
        return usage_error(err, "%.*s takes no value", (int)strcspn(word, "="), word);
    return optopt ? usage_error(err, "unknown option -%c", optopt) : usage_error(err, "unknown option %s", word);
}

/* Before the command is known, this stops at its name. What remains is left in ctl->args. */
static int parse_options(struct invocation *ctl, int argc, char **argv, struct info_options *info, struct error *err)
{
    struct option options[MAX_OPTIONS + 4] = {
        {"help", no_argument, NULL, 'h'},
        {"socket", required_argument, NULL, FLAG_SOCKET},
    };

    if (!ctl->command)
        options[2] = (struct option){"version", no_argument, NULL, FLAG_VERSION};
    for (int i = 0; ctl->command && i < MAX_OPTIONS && ctl->command->options[i].name; i++) {
        const struct command_option *own = &ctl->command->options[i];
        options[2 + i] =
            (struct option){own->name, own->value ? required_argument : no_argument, NULL, FLAG_OF_COMMAND + i};
    }

    const char *letters = !ctl->command || ctl->command->runs_program ? "+:h" : ":h";
    optind = 0;
    for (int flag; (flag = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (flag == 'h')
            info->help = true;
        else if (flag == FLAG_VERSION)
            info->version = true;
        else if (flag == FLAG_SOCKET)
            ctl->socket = optarg;
        else if (flag < FLAG_OF_COMMAND)
            return wrong_option(flag, argv[optind - 1], err);
        else if (ctl->values[flag - FLAG_OF_COMMAND] && optarg)
            return usage_error(err, "--%s is given twice", options[2 + flag - FLAG_OF_COMMAND].name);
        else
            ctl->values[flag - FLAG_OF_COMMAND] = optarg ? optarg : "";
    }
    ctl->args = argv + optind;
    ctl->n_args = argc - optind;
    return 0;
}

static int parse(struct invocation *ctl, int argc, char **argv, struct info_options *info, struct error *err)
{
    int rc = parse_options(ctl, argc, argv, info, err);

    if (rc != 0 || ctl->n_args == 0)
        return rc;
    if (strcmp(ctl->args[0], "help") == 0) {
        info->help = true;
        return ctl->n_args > 1 ? find_command(ctl->args[1], &ctl->command, err) : 0;
    }
    rc = find_command(ctl->args[0], &ctl->command, err);
    return rc != 0 ? rc : parse_options(ctl, ctl->n_args, ctl->args, info, err);
}

static int run(struct invocation *ctl, struct error *err)
{
    const struct command *command = ctl->command;

    if (!command)
        return usage_error(err, "give a command, such as stats");
    if (ctl->n_args < command->min_args)
        return usage_error(err, "%s needs %s", command->name, command->arguments);
    if (ctl->n_args > command->max_args)
        return usage_error(err, "unexpected argument \"%s\"", ctl->args[command->max_args]);
    /* An unset shell variable must not send a command to the default daemon. */
    if (ctl->socket && !*ctl->socket)
        return usage_error(err, "--socket needs a path");
    ctl->socket = socket_path_or_default(ctl->socket);
    tenants_ask_through(ctl);

    int rc = command->run(ctl, err);
    gpupool_disconnect(ctl->pool);
    return rc;
}

int main(int argc, char **argv)
{
    struct invocation ctl = {0};
    struct info_options info = {0};
    struct error err = {0};

    /* Names are UTF-8 whatever the locale, and tables must know how wide their characters are. */
    setlocale(LC_CTYPE, "C.UTF-8");

    int rc = parse(&ctl, argc, argv, &info, &err);
    if (rc == 0 && info.help)
        print_help(ctl.command);
    else if (rc == 0 && info.version)
        printf("gpupoolctl %s\n", gpupool_version());
    else if (rc == 0)
        rc = run(&ctl, &err);
    if ((fflush(stdout) != 0 || ferror(stdout)) && rc == 0)
        rc = error_errno(&err, "cannot write to standard output");
    if (rc == 0)
        return ctl.exit_status;

    print_line(stderr, "gpupoolctl: %s", err.text);
    if (rc == WRONG_USAGE)
        fprintf(stderr, "Try `gpupoolctl %s%s--help`.\n", ctl.command ? ctl.command->name : "", ctl.command ? " " : "");
    if (ctl.exit_status != 0)
        return ctl.exit_status;
    if (ctl.command && ctl.command->runs_program)
        return EXIT_OWN_FAILURE;
    return rc == WRONG_USAGE ? EXIT_USAGE : EXIT_FAILURE;
}
