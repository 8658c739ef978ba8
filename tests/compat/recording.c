#include "tests/compat/recording.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MAX_FILE_SIZE (64 * MIB)

void *message_new(const ProtobufCMessageDescriptor *type)
{
    void *message = malloc(type->sizeof_message);

    MUST(message);
    protobuf_c_message_init(type, message);
    return message;
}

void *message_append(void ***items, size_t *count, const ProtobufCMessageDescriptor *type)
{
    MUST(*items = reallocarray(*items, *count + 1, sizeof(**items)));
    return (*items)[(*count)++] = message_new(type);
}

ProtobufCBinaryData bytes_copy(const void *bytes, size_t size)
{
    ProtobufCBinaryData copy = {size, malloc(size + 1)};

    MUST(copy.data);
    if (size > 0)
        memcpy(copy.data, bytes, size);
    return copy;
}

void recording_save(const Recording__Recording *recording, const char *path)
{
    uint8_t *bytes = malloc(recording__recording__get_packed_size(recording));
    FILE *file = fopen(path, "we");

    MUST(bytes && file && fwrite(bytes, recording__recording__pack(recording, bytes), 1, file) == 1);
    MUST(fclose(file) == 0);
    free(bytes);
}

Recording__Recording *recording_load(const char *path)
{
    struct stat status;

    if (stat(path, &status) != 0)
        die("there is no %s", path);
    char *bytes = file_read(path);
    Recording__Recording *recording = recording__recording__unpack(NULL, (size_t)status.st_size, (uint8_t *)bytes);
    if (!recording)
        die("%s is not a recording", path);
    free(bytes);
    return recording;
}

void recording_free(Recording__Recording *recording)
{
    recording__recording__free_unpacked(recording, NULL);
}

const ProtobufCMessageDescriptor *body_type(const Recording__Message *message)
{
    switch (message->kind) {
    case RECORDING__MESSAGE__KIND__REQUEST:
        return &wire__request__descriptor;
    case RECORDING__MESSAGE__KIND__REPLY:
        return &wire__reply__descriptor;
    case RECORDING__MESSAGE__KIND__EVENT:
        return &wire__event__descriptor;
    default:
        return NULL;
    }
}

void *body_unpack(const Recording__Message *message)
{
    return protobuf_c_message_unpack(body_type(message), NULL, message->body.len, message->body.data);
}

/* By whole words, so that no id is cut in two. */
void file_capture_changes(Recording__File *out, int fd, uint64_t *known, size_t size)
{
    size_t words = (size + sizeof(*known) - 1) / sizeof(*known);
    uint64_t *now = calloc(words + 1, sizeof(*now));

    MUST(now && pread(fd, now, size, 0) == (ssize_t)size);
    for (size_t start = 0, end; start < words; start = end + 1) {
        for (end = start; now[end] != known[end]; end++)
            known[end] = now[end];
        if (end == start)
            continue;
        Recording__File__Run *run = APPEND(out, runs, recording__file__run);
        run->offset = start * sizeof(*now);
        run->bytes = bytes_copy(now + start, min_u64(end * sizeof(*now), size) - run->offset);
    }
    free(now);
}

uint64_t *file_blank(size_t size)
{
    uint64_t *words = calloc(size / sizeof(*words) + 2, sizeof(*words));

    MUST(words);
    return words;
}

static void capture_memory(Recording__File *out, int fd, size_t size)
{
    uint64_t *zeroes = file_blank(size);

    out->size = size;
    out->seals = (uint32_t)fcntl(fd, F_GET_SEALS);
    file_capture_changes(out, fd, zeroes, size);
    free(zeroes);
}

void file_capture(Recording__File *out, int fd)
{
    char link[32], target[PATH_SIZE] = "";
    struct stat status;

    snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
    MUST(readlink(link, target, sizeof(target) - 1) > 0 && fstat(fd, &status) == 0);
    if (strstr(target, "/memfd:"))
        capture_memory(out, fd, (size_t)status.st_size);
    else if (strstr(target, "pidfd"))
        out->kind = RECORDING__FILE__KIND__PIDFD;
    else if (strstr(target, "eventfd"))
        out->kind = RECORDING__FILE__KIND__EVENTFD;
    else if (S_ISSOCK(status.st_mode))
        out->kind = RECORDING__FILE__KIND__SOCKET;
    else
        die("a descriptor of %s cannot be recorded", target);
}

static int revive_memory(const Recording__File *file)
{
    uint64_t size = min_u64(file->size, MAX_FILE_SIZE);
    int fd = memfd_create("revived", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    MUST(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    for (size_t i = 0; i < file->n_runs; i++) {
        const Recording__File__Run *run = file->runs[i];
        uint64_t length = min_u64(run->bytes.len, excess(size, run->offset));
        MUST(length == 0 || pwrite(fd, run->bytes.data, length, (off_t)run->offset) == (ssize_t)length);
    }
    int known_seals = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE | F_SEAL_FUTURE_WRITE;
    MUST(fcntl(fd, F_ADD_SEALS, (int)file->seals & known_seals) == 0);
    return fd;
}

static int revive_socket(int *other_end)
{
    int ends[2];

    MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0);
    if (other_end && *other_end < 0)
        *other_end = ends[1];
    else
        close(ends[1]);
    return ends[0];
}

int file_revive(const Recording__File *file, int *other_end)
{
    int fd = -1;

    if (file->kind == RECORDING__FILE__KIND__PIDFD)
        fd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    else if (file->kind == RECORDING__FILE__KIND__SOCKET)
        fd = revive_socket(other_end);
    else if (file->kind == RECORDING__FILE__KIND__EVENTFD)
        fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    else
        fd = revive_memory(file);
    MUST(fd >= 0);
    return fd;
}

bool message_send(int socket, const Recording__Message *message, int *other_end)
{
    size_t n_fds = min_u64(message->n_files, PROTOCOL_MAX_FDS + 1);
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE((PROTOCOL_MAX_FDS + 1) * sizeof(int))];
    } control = {{.cmsg_len = CMSG_LEN(n_fds * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct iovec parts[] = {{message->header.data, message->header.len}, {message->body.data, message->body.len}};
    struct msghdr envelope = {.msg_iov = parts,
                              .msg_iovlen = ARRAY_SIZE(parts),
                              .msg_control = &control,
                              .msg_controllen = n_fds ? CMSG_SPACE(n_fds * sizeof(int)) : 0};
    int fds[PROTOCOL_MAX_FDS + 1];

    for (size_t i = 0; i < n_fds; i++)
        fds[i] = file_revive(message->files[i], other_end);
    memcpy(CMSG_DATA(&control.header), fds, n_fds * sizeof(int));
    ssize_t sent = sendmsg(socket, &envelope, MSG_NOSIGNAL | MSG_DONTWAIT);
    for (size_t i = 0; i < n_fds; i++)
        close(fds[i]);
    return sent == (ssize_t)(message->header.len + message->body.len);
}

int listen_at(const char *path)
{
    struct sockaddr_un address;
    struct error err;
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);

    unlink(path);
    MUST(fd >= 0 && socket_address(path, &address, &err) == 0);
    MUST(bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0 && listen(fd, SOMAXCONN) == 0);
    return fd;
}
