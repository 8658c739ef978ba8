/* Questions about what opens, for whom, and for how long. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/contract/questions/questions.h"
#include "tests/gpu/runtime.h"

enum {
    RECOVERY_MS = 1000,
    IMPORTERS = 3
};

static struct peer peer_that_did(step_fn *step, const struct process_options *options)
{
    struct peer peer = peer_start(options);

    CU_MUST(peer_do(&peer, step));
    return peer;
}

static CUresult open_and_check(struct peer *peer, step_fn *open, const struct peer *exporter)
{
    item_hand_over(&peer->item, &exporter->item);
    TRY(peer_do(peer, open));
    return peer_do(peer, memory_check);
}

static void share_between(const char *names, struct process_options from, struct process_options to)
{
    struct peer exporter = peer_that_did(ipc_create, &from), importer = peer_start(&to);

    printf("  %s\n", names);
    answer("  IPC handle", open_and_check(&importer, ipc_open, &exporter));
    CU_MUST(peer_do(&exporter, vmm_create_full));
    CU_MUST(peer_do(&exporter, event_create));
    answer("  VMM descriptor", open_and_check(&importer, vmm_open, &exporter));
    answer("  IPC event", peer_do(&importer, event_open));
    child_kill(importer.child);
    child_kill(exporter.child);
    close(exporter.item.fd);
}

static bool may_start_other_users(void)
{
    const char *why = why_no_other_users();

    if (why)
        answer_text("other users and namespaces", "not tried: %s", why);
    return !why;
}

void ask_other_users(void)
{
    const struct process_options root = {0}, alice = {.uid = UID_ALICE}, bob = {.uid = UID_BOB};

    if (!may_start_other_users())
        return;
    share_between("from root to a user", root, alice);
    share_between("from a user to root", alice, root);
    share_between("from one user to another", alice, bob);
}

void ask_descriptor_lifetime(void)
{
    struct peer exporter = peer_that_did(vmm_create_full, NULL), importers[IMPORTERS];
    CUresult result = CUDA_SUCCESS;

    /* Unless persistence mode is on, the driver may tear the device down now. */
    child_kill(exporter.child);
    sleep_ms(device_is_fake() ? 0 : RECOVERY_MS);
    for (size_t i = 0; i < IMPORTERS; i++)
        importers[i] = peer_start(NULL);
    answer("contents after the last CUDA process was killed", open_and_check(&importers[0], vmm_open, &exporter));
    for (size_t i = 0; i < 10 * IMPORTERS && result == CUDA_SUCCESS; i++)
        result = open_and_check(&importers[i % IMPORTERS], vmm_open, &exporter);
    answer("ten more imports in each of three processes", result);
    if (peer_do(&importers[0], vmm_import) == CUDA_SUCCESS)
        answer("exporting an imported handle", peer_do(&importers[0], vmm_export));
}

static uint64_t free_bytes(struct peer *observer)
{
    CU_MUST(peer_do(observer, free_memory));
    return observer->item.figure;
}

static void answer_recovery(const char *subject, struct peer *observer, uint64_t wanted)
{
    uint64_t start = now_ns(), deadline = deadline_after(device_is_fake() ? 0 : RECOVERY_MS);

    while (free_bytes(observer) < wanted && now_ns() < deadline)
        sleep_ms(1);
    if (observer->item.figure >= wanted)
        answer_text(subject, "back within %.1f ms", (double)(now_ns() - start) / NS_PER_MS);
    else
        answer_text(subject, "still in use");
}

static void lose_ipc_block(bool by_death)
{
    struct peer importer = peer_start(NULL), late = peer_start(NULL), exporter = peer_start(NULL);
    const uint64_t size = 2 * GIB, wanted = free_bytes(&late) - size / 4;

    puts(by_death ? "  after the exporter is killed" : "  after the exporter frees it");
    exporter.item.size = size;
    CU_MUST(peer_do(&exporter, ipc_create));
    exporter.item.size = BLOCK_SIZE;
    CU_MUST(open_and_check(&importer, ipc_open, &exporter));
    if (by_death)
        child_kill(exporter.child);
    else
        answer("  the free", peer_do(&exporter, ipc_free));
    answer("  reading an open mapping", peer_do(&importer, memory_check));
    if (answer("  a new open", open_and_check(&late, ipc_open, &exporter)))
        CU_MUST(peer_do(&late, ipc_close));
    answer_recovery("  the memory, while it is open", &late, wanted);
    answer("  closing", peer_do(&importer, ipc_close));
    answer_recovery("  the memory, once it is closed", &late, wanted);
    children_kill();
}

void ask_ipc_lifetime(void)
{
    lose_ipc_block(false);
    lose_ipc_block(true);
}

/* A library that is handed a pool pointer, as NCCL is, may try to share it by a handle of its own. */
static void export_imported(const char *subject, step_fn *create, step_fn *open)
{
    struct peer exporter = peer_that_did(create, NULL), importer = peer_start(NULL);

    CU_MUST(open_and_check(&importer, open, &exporter));
    if (answer(subject, peer_do(&importer, ipc_export))) {
        struct peer third = peer_start(NULL);
        answer("  opening that handle in a third process", open_and_check(&third, ipc_open, &importer));
    }
    children_kill();
}

void ask_ipc_identity(void)
{
    struct peer exporter = peer_that_did(ipc_create, NULL), importer = peer_start(NULL);
    struct item first = exporter.item;

    CU_MUST(open_and_check(&importer, ipc_open, &exporter));
    CUdeviceptr opened = importer.item.address;
    if (answer("a second open", peer_do(&importer, ipc_open))) {
        answer_text("its address", importer.item.address == opened ? "the same" : "another");
        CU_MUST(peer_do(&importer, ipc_close));
        importer.item.address = opened;
        answer("reading after one of two closes", peer_do(&importer, memory_check));
    }
    child_kill(importer.child);

    CU_MUST(peer_do(&exporter, ipc_free));
    CU_MUST(peer_do(&exporter, ipc_create));
    answer_text("a new block after a free", "%s address, %s handle",
                exporter.item.address == first.address ? "the same" : "another",
                memcmp(&exporter.item.ipc, &first.ipc, sizeof(first.ipc)) == 0 ? "the same" : "another");

    struct program_result result = runtime_open(&exporter.item.ipc, 0, exporter.item.size, exporter.item.value);
    answer_text("cudaIpcOpenMemHandle", "%s", result.status == 0 ? "works" : result.output);

    export_imported("cuIpcGetMemHandle of an opened IPC block", ipc_create, ipc_open);
    export_imported("cuIpcGetMemHandle of an imported VMM mapping", vmm_create_full, vmm_open);
}

static void ask_ipc_errors(void)
{
    struct peer exporter = peer_that_did(ipc_create, NULL), importer = peer_start(NULL), changed = exporter;

    answer("opening one's own handle", peer_do(&changed, ipc_open));
    changed.item.address = exporter.item.address + 4096;
    answer("exporting an interior pointer", peer_do(&changed, ipc_export));

    item_hand_over(&importer.item, &exporter.item);
    changed = importer;
    changed.item.ipc_flags = 0;
    if (answer("opening with flags 0", peer_do(&changed, ipc_open)))
        CU_MUST(peer_do(&changed, ipc_close));
    CU_MUST(peer_do(&importer, ipc_open));
    CU_MUST(peer_do(&importer, ipc_close));
    answer("closing twice", peer_do(&importer, ipc_close));
    memset(&importer.item.ipc, 0x5a, sizeof(importer.item.ipc));
    answer("opening a garbled handle", peer_do(&importer, ipc_open));
}

static void ask_vmm_errors(void)
{
    struct peer peer = peer_that_did(vmm_create, NULL);

    peer.item.size = BLOCK_SIZE / 2;
    answer("mapping the first half of a VMM handle", peer_do(&peer, vmm_map));
    peer.item.map_offset = BLOCK_SIZE / 2;
    answer("mapping with an offset", peer_do(&peer, vmm_map));
    MUST((peer.item.fd = open("/dev/null", O_RDWR | O_CLOEXEC)) >= 0);
    answer("importing a descriptor of /dev/null", peer_do(&peer, vmm_import));
}

static CUresult create_context(struct item *item)
{
    (void)item;
    device_context_create(0);
    return CUDA_SUCCESS;
}

static void use_in_second_context(const char *subject, step_fn *use)
{
    struct peer exporter = peer_that_did(ipc_create, NULL), importer = peer_start(NULL);

    CU_MUST(open_and_check(&importer, ipc_open, &exporter));
    CU_MUST(peer_do(&importer, create_context));
    answer(subject, peer_do(&importer, use));
    children_kill();
}

void ask_error_codes(void)
{
    const struct process_options outside = {0}, inside = {.namespaces = CLONE_NEWPID};

    ask_ipc_errors();
    ask_vmm_errors();
    use_in_second_context("a kernel on an IPC block that another context opened", memory_fill_by_kernel);
    use_in_second_context("opening that block in the second context too", ipc_open);
    if (!may_start_other_users())
        return;
    share_between("into another pid namespace", outside, inside);
    share_between("between two pid namespaces, both pid 1", inside, inside);
}

void ask_without_context(void)
{
    int mode = device_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
    struct peer client = peer_start(NULL);
    uint64_t before = free_bytes(&client);
    struct peer server = peer_start_bare(NULL);

    answer_text("compute mode (3 is EXCLUSIVE_PROCESS)", "%d", mode);
    if (answer("creating", peer_do(&server, vmm_create)) && answer("exporting", peer_do(&server, vmm_export))) {
        item_hand_over(&client.item, &server.item);
        answer("mapping it in the process that has the context", peer_do(&client, vmm_open));
        answer_text("cost without a context", "%" PRIu64 " MiB",
                    excess(before - BLOCK_SIZE, free_bytes(&client)) / MIB);
    }
    before = free_bytes(&client);
    if (answer("making a second context", peer_do(&server, context_start)))
        answer_text("cost of that context", "%" PRIu64 " MiB", excess(before, free_bytes(&client)) / MIB);
}

static void write_read_only(const char *how, step_fn *write, struct peer *exporter)
{
    struct peer reader = peer_start(NULL);

    reader.item.access = CU_MEM_ACCESS_FLAGS_PROT_READ;
    CU_MUST(peer_do(exporter, memory_fill));
    CU_MUST(open_and_check(&reader, vmm_open, exporter));
    reader.item.value++;
    answer(how, peer_do(&reader, write));
    answer("  the writer's context afterwards", peer_do(&reader, free_memory));
    answer("  reading the old bytes in another process", peer_do(exporter, memory_check));
    child_kill(reader.child);
}

static CUresult check_new_block_is_zero(struct item *item)
{
    item->value = 0;
    TRY(vmm_unmap(item));
    TRY(vmm_release(item));
    TRY(vmm_create(item));
    TRY(vmm_map(item));
    TRY(vmm_set_access(item));
    return memory_check(item);
}

void ask_read_only(void)
{
    struct peer exporter = peer_that_did(vmm_create_full, NULL);

    write_read_only("a memset", memory_fill, &exporter);
    write_read_only("a copy from the host", memory_upload, &exporter);
    write_read_only("a kernel's write", memory_fill_by_kernel, &exporter);
    close(exporter.item.fd);
    exporter.item.fd = -1;
    answer("reading zeroes from a block made right after a free", peer_do(&exporter, check_new_block_is_zero));
}
