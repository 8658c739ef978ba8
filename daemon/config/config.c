#include "daemon/config/config.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/config/file.h"
#include "daemon/config/reader.h"
#include "daemon/config/rules.h"
#include "proto/protocol.h"

static int blame_flag(struct error *err, const char *flag)
{
    config_blame(err, flag, 0);
    return GPUPOOL_E_INVALID;
}

static int check_socket_path(const char *path, struct error *err)
{
    struct sockaddr_un address;

    return *path ? socket_address(path, &address, err) : error_set(err, GPUPOOL_E_INVALID, "the path is empty");
}

/* Checks the socket, but leaves choosing it to choose_socket(). */
static int apply_flags(struct config *config, const struct config_flags *flags, struct error *err)
{
    if (flags->socket && check_socket_path(flags->socket, err) != 0)
        return blame_flag(err, "--socket");
    if (flags->store && check_socket_path(flags->store, err) != 0)
        return blame_flag(err, "--store");
    if (flags->idle_timeout && parse_time_ms(flags->idle_timeout, &config->idle_timeout_ms, err) != 0)
        return blame_flag(err, "--idle-timeout");
    if (flags->sharing && parse_sharing(flags->sharing, &config->sharing, err) != 0)
        return blame_flag(err, "--sharing");
    if (flags->max_size && parse_size_limit(flags->max_size, &config->rules->flag_size, err) != 0)
        return blame_flag(err, "--max-size");
    config->rules->has_flag_size = flags->max_size != NULL;
    return 0;
}

int config_check_flags(const struct config_flags *flags, struct error *err)
{
    return apply_flags(&(struct config){.rules = &(struct config_rules){0}}, flags, err);
}

static int apply_file(struct config *config, const char *given, struct error *err)
{
    const char *path = given ? given : CONFIG_DEFAULT_FILE;
    FILE *file = fopen(path, "re");

    if (!file && !given && errno == ENOENT)
        return 0;
    if (!file) {
        error_format(err, "cannot open the config file: %m");
        config_blame(err, path, 0);
        return error_with_status(err, GPUPOOL_E_INVALID);
    }
    int rc = config_apply_file(config, file, path, err);
    fclose(file);
    return rc;
}

/* The flag, else the environment, which clients follow too, else the file, else the default. */
static int choose_socket(struct config *config, const char *flag, struct error *err)
{
    const char *variable = secure_getenv("GPUPOOL_SOCKET");

    if (config->socket && !flag && !(variable && *variable))
        return 0;
    free(config->socket);
    config->socket = strdup(socket_path_or_default(flag));
    return config->socket ? 0 : error_no_heap(err);
}

int config_load(const struct config_flags *flags, struct config **out, struct error *err)
{
    struct config *config = malloc(sizeof(*config));

    if (!config)
        return error_no_heap(err);
    *config = (struct config){
        .socket_mode = 0660,
        .socket_group = (gid_t)-1,
        .observer = (uid_t)-1,
        .idle_timeout_ms = 30000,
        .switch_after_ms = 1000,
        .rules = calloc(1, sizeof(*config->rules)),
    };

    int rc = config->rules ? apply_file(config, flags->file, err) : error_no_heap(err);
    if (rc == 0)
        rc = apply_flags(config, flags, err);
    if (rc == 0)
        rc = choose_socket(config, flags->socket, err);
    if (rc != 0) {
        config_free(config);
        return rc;
    }
    *out = config;
    return 0;
}

void config_free(struct config *config)
{
    if (!config)
        return;
    if (config->rules) {
        free(config->rules->path);
        free(config->rules->items);
    }
    free(config->rules);
    free(config->tenants);
    free(config->socket);
    free(config);
}
