/*
 * Values as people type them, in a config file or on a command line. Letter case and spaces do not matter. A mistake
 * is GPUPOOL_E_INVALID, with a sentence that quotes the text; the caller says where it stood.
 */
#pragma once

#include "common/error.h"
#include "common/uuid.h"

/* A number of bytes, or a share of a device. */
struct size_spec {
    uint64_t value; /* bytes, or millionths of the whole */
    bool is_share;
};

#define WHOLE_SHARE UINT64_C(1000000)
#define NO_SIZE_LIMIT ((struct size_spec){.value = UINT64_MAX})

/* "4096", "512M", "1.5GiB", "2 gb" (all powers of 1024), "80%". A fraction of a byte is dropped. */
int parse_size(const char *text, struct size_spec *out, struct error *err);
uint64_t size_spec_bytes(struct size_spec spec, uint64_t whole);

/* The same for a limit on a device's memory. Unless written as 0, less than a node is refused with the likely spelling.
 */
int parse_size_limit(const char *text, struct size_spec *out, struct error *err);

/* "500ms", "30s", "5min", "1.5h", "2d"; a bare number is seconds. 0, or from a millisecond to 365 days. */
int parse_time_ms(const char *text, uint64_t *out, struct error *err);

/* Decimal digits and nothing else. */
int parse_count(const char *text, uint64_t max, uint64_t *out, struct error *err);

/* "auto", "ipc" or "vmm". */
int parse_sharing(const char *text, gpupool_sharing *out, struct error *err);
const char *sharing_name(gpupool_sharing sharing);

/* A device, in one spelling: "host", "cuda:N", or "GPU-" and all or the start of a UUID. */
struct device_spec {
    char name[48];
};

/* Also takes a bare N, and a UUID without "GPU-" or with "MIG-". The first 8 digits of a UUID are enough. */
int parse_device(const char *text, struct device_spec *out, struct error *err);

/* A whole UUID, as NVML gives it. */
bool parse_uuid(const char *text, struct uuid *out);

/* `name` is "host" or "cuda:N". */
bool device_spec_matches(const struct device_spec *spec, const char *name, const struct uuid *uuid);
