/* iceoryx through its C binding, used as its own iceperf benchmark uses it. */
#include "tests/bench/transport.h"

#ifdef ICEORYX_ROUDI
#include <iceoryx_binding_c/api.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static iox_pub_t publisher;
static iox_sub_t subscriber;
static iox_ws_t waitset;
static uint32_t message_size;

static bool roudi_is_ready(pid_t roudi, const char *log_path)
{
    char *log = file_read(log_path);
    bool ready = strstr(log, "RouDi is ready") != NULL;

    if (!ready && process_has_ended(roudi))
        bench_fail("iox-roudi did not start; a machine can run only one:\n%s", log);
    free(log);
    return ready;
}

pid_t roudi_start(void)
{
    struct path config = scratch_path("roudi.toml"), log = scratch_path("roudi.log");

    file_write(config.chars, "[general]\nversion = 1\n[[segment]]\n"
                             "[[segment.mempool]]\nsize = 128\ncount = 16\n"
                             "[[segment.mempool]]\nsize = 1048576\ncount = 8\n"
                             "[[segment.mempool]]\nsize = 33177600\ncount = 6\n");
    pid_t roudi = process_start((const char *[]){ICEORYX_ROUDI, "-m", "off", "-c", config.chars, NULL}, NULL,
                                (struct process_files){.output = log.chars});
    WAIT_UNTIL(roudi_is_ready(roudi, log.chars));
    return roudi;
}

void roudi_stop(pid_t roudi)
{
    kill(roudi, SIGTERM);
    process_wait(roudi);
}

static void iceoryx_open(struct transport_setup setup)
{
    static const char *const names[] = {"gpupool-bench-0", "gpupool-bench-1"};
    static iox_pub_storage_t publisher_storage;
    static iox_sub_storage_t subscriber_storage;
    static iox_ws_storage_t waitset_storage;

    iox_set_loglevel(Iceoryx_LogLevel_Error);
    iox_runtime_init(names[setup.side]);
    message_size = (uint32_t)setup.size;
    publisher = iox_pub_init(&publisher_storage, "bench", "latency", names[setup.side], NULL);
    subscriber = iox_sub_init(&subscriber_storage, "bench", "latency", names[!setup.side], NULL);
    WAIT_UNTIL(iox_pub_has_subscribers(publisher) &&
               iox_sub_get_subscription_state(subscriber) == SubscribeState_SUBSCRIBED);
    if (!setup.sleeping)
        return;
    waitset = iox_ws_init(&waitset_storage);
    if (iox_ws_attach_subscriber_event(waitset, subscriber, SubscriberEvent_DATA_RECEIVED, 0, NULL) !=
        WaitSetResult_SUCCESS)
        bench_fail("iceoryx refused the waitset");
}

static void iceoryx_send(uint64_t number)
{
    void *chunk;

    if (iox_pub_loan_chunk(publisher, &chunk, message_size) != AllocationResult_SUCCESS)
        bench_fail("iceoryx has no free chunk");
    *(uint64_t *)chunk = number;
    iox_pub_publish_chunk(publisher, chunk);
}

static uint64_t iceoryx_receive(void)
{
    iox_notification_info_t notification;
    const void *chunk;
    uint64_t missed;

    do {
        if (waitset)
            iox_ws_wait(waitset, &notification, 1, &missed);
    } while (iox_sub_take_chunk(subscriber, &chunk) != ChunkReceiveResult_SUCCESS);
    uint64_t number = *(const uint64_t *)chunk;
    iox_sub_release_chunk(subscriber, chunk);
    return number;
}

const struct transport iceoryx_transport = {iceoryx_open, iceoryx_send, iceoryx_receive};
#endif
