/* gpupoold's command line. */
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <sysexits.h>

#include "daemon/driver/message.h"
#include "daemon/driver/serve.h"
#include "daemon/log.h"
#include "daemon/server/tenant_socket.h"
#include "daemon/service.h"
#include "daemon/store/program.h"
#include "proto/protocol.h"

enum {
    EXIT_USAGE = 2
};

static const char usage[] =
    "Usage: gpupoold [OPTION]...\n"
    "Owns GPU and host memory, pools it, and shares it between processes. Stays in the foreground.\n"
    "\n"
    "  --config FILE        default: " CONFIG_DEFAULT_FILE ", if it exists\n"
    "  --socket PATH        default: $GPUPOOL_SOCKET, else " GPUPOOL_DEFAULT_SOCKET "\n"
    "  --idle-timeout TIME  give idle memory back after this long; default: 30s\n"
    "  --max-size SIZE      cap each device, as in 512M, 1.5GiB or 80%;\n"
    "                       default: all of a GPU, and half of the host's memory\n"
    "  --sharing KIND       auto, ipc or vmm; default: auto\n"
    "  --watch-config       reload whenever the config file changes\n"
    "  --store PATH         without systemd: keep bundles and channels in the store at PATH\n"
    "  --serve-store PATH   be that store, and no daemon; takes no other option\n"
    "  --check              read the config, say what is wrong with it, and exit\n"
    "  --help, --version\n"
    "\n"
    "SIGHUP reloads the config. See gpupoold(8) and gpupool.conf(5).\n";

static int wrong_usage(void)
{
    fputs("Try 'gpupoold --help'.\n", stderr);
    return EXIT_USAGE;
}

static int check_config(const struct config_flags *flags)
{
    struct config *config;
    struct error err;

    if (config_load(flags, &config, &err) != 0) {
        log_error("%s", err.text);
        return EXIT_FAILURE;
    }
    /* systemd sets MAINPID for a reload's commands. Only they run as the daemon does, in its sandbox. */
    int status = EXIT_SUCCESS;
    for (size_t i = 0; getenv("MAINPID") && i < config->n_tenants; i++) {
        if (*config->tenants[i].socket && tenant_socket_check_place(config->tenants[i].socket, &err) != 0) {
            log_error("tenant %s: %s", config->tenants[i].name, err.text);
            status = EXIT_FAILURE;
        }
    }
    config_free(config);
    return status;
}

static int serve_store(const char *path, int n_options)
{
    struct error err;

    if (n_options > 1 || !*path) {
        log_error("--serve-store takes a path, and no other option");
        return wrong_usage();
    }
    if (store_program_run(path, &err) == 0)
        return EXIT_SUCCESS;
    log_error("%s", err.text);
    return EXIT_FAILURE;
}

int main(int argc, char **argv)
{
    static const struct option options[] = {
        {"config", required_argument, NULL, 'c'},
        {"socket", required_argument, NULL, 's'},
        {"idle-timeout", required_argument, NULL, 'i'},
        {"max-size", required_argument, NULL, 'm'},
        {"sharing", required_argument, NULL, 'k'},
        {"watch-config", no_argument, NULL, 'w'},
        {"store", required_argument, NULL, 'o'},
        {"serve-store", required_argument, NULL, 'O'},
        {"check", no_argument, NULL, 't'},
        {"help", no_argument, NULL, 'h'},
        {"version", no_argument, NULL, 'v'},
        {0},
    };
    struct config_flags flags = {0};
    const char *served_store = NULL;
    bool only_check = false;
    int n_options = 0;
    struct error err;

    if (argc == 1 && strcmp(argv[0], DRIVER_PROGRAM) == 0)
        driver_serve();
    for (int option; (option = getopt_long(argc, argv, "h", options, NULL)) != -1; n_options++) {
        switch (option) {
        case 'c':
            flags.file = optarg;
            break;
        case 's':
            flags.socket = optarg;
            break;
        case 'i':
            flags.idle_timeout = optarg;
            break;
        case 'm':
            flags.max_size = optarg;
            break;
        case 'k':
            flags.sharing = optarg;
            break;
        case 'w':
            flags.watch_file = true;
            break;
        case 'o':
            flags.store = optarg;
            break;
        case 'O':
            served_store = optarg;
            break;
        case 't':
            only_check = true;
            break;
        case 'h':
            fputs(usage, stdout);
            return EXIT_SUCCESS;
        case 'v':
            puts("gpupoold " GPUPOOL_VERSION);
            return EXIT_SUCCESS;
        default:
            return wrong_usage();
        }
    }
    if (optind < argc) {
        log_error("takes only options, and got \"%s\"", argv[optind]);
        return wrong_usage();
    }
    if (served_store)
        return serve_store(served_store, n_options);
    if (config_check_flags(&flags, &err) != 0) {
        log_error("%s", err.text);
        return wrong_usage();
    }
    if (only_check)
        return check_config(&flags);

    /* A daemon that a job has started owns memory for everyone, so its driver processes must not count as the job. */
    unsetenv(JOB_VARIABLE);
    int rc = service_run(&flags, &err);
    if (rc != 0)
        log_error("%s", err.text);
    return rc == 0 ? EXIT_SUCCESS : rc == GPUPOOL_E_INVALID ? EX_CONFIG : EXIT_FAILURE;
}
