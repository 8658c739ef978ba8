#include <gpupool/ticket.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/notes.h"
#include "client/lib/pool/allocator.h"
#include "common/text.h"

#define WHITE_SPACE " \t\n\v\f\r"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* An allocation or an opened ticket. */
struct holding {
    struct opened_info info; /* an allocation has no ticket here, and the grant is its lease's */
    bool opened;
};

static int find_holding(gpupool *pool, void *ptr, const void *out, struct holding *holding, struct error *err)
{
    uint64_t address = (uintptr_t)ptr;
    struct place place;

    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;
    if (!ptr || !out)
        return error_set(err, GPUPOOL_E_INVALID, "%s",
                         ptr ? "the call was given no place for its result"
                             : "NULL cannot be shared; an allocation of 0 bytes has no memory");

    struct allocator *allocator = allocator_of(pool);
    if (place_lock(&allocator->directory, address, &place)) {
        *holding = (struct holding){.info = {.address = address,
                                             .size = place.range.size,
                                             .shelf = place.arena->shelf,
                                             .grant = place.lease->grant}};
        place_unlock(&place);
        if (place.range.address == address && place.range.state != RANGE_PARKED)
            return 0;
    }
    holding->opened = true;
    if (opens_find(allocator, address, &holding->info) && holding->info.address == address)
        return 0;
    return allocator_refuse_pointer(allocator, address, err);
}

static int prolong(gpupool *pool, gpupool_ticket ticket, int64_t hold_ms, struct error *err)
{
    struct call call = {CALL_INIT, .once = true};
    Wire__Prolong body = WIRE__PROLONG__INIT;

    body.ticket = (ProtobufCBinaryData){.len = sizeof(ticket.bytes), .data = ticket.bytes};
    body.hold_ms = hold_ms;
    call.request.body_case = WIRE__REQUEST__BODY_PROLONG;
    call.request.prolong = &body;
    int rc = rpc_call(pool, &call, err);
    if (rc == 0)
        call_end(&call);
    return rc;
}

gpupool_status gpupool_share(gpupool *pool, void *ptr, const gpupool_share_options *options, gpupool_ticket *out)
{
    struct error *err = thread_error();
    gpupool_share_options chosen;
    struct holding holding;

    int rc = find_holding(pool, ptr, out, &holding, err);
    if (rc == 0)
        rc = options_read(&chosen, sizeof(chosen), options, err);
    if (rc == 0 && chosen.hold_ms < -1)
        rc = error_set(err, GPUPOOL_E_INVALID, "hold_ms is %lld; give 0 for no hold, a time, or -1 for no deadline",
                       (long long)chosen.hold_ms);
    if (rc == 0)
        rc = stream_finish(holding.info.shelf->gpu, chosen.stream, err);
    if (rc != 0)
        return rc;

    notes_count_ticket(pool);
    gpupool_ticket ticket = holding.info.ticket;
    rc = holding.opened ? shares_check_run(pool, holding.info.grant.run, err)
                        : shares_ticket(allocator_of(pool), holding.info.address, &ticket, err);
    if (rc == 0 && chosen.hold_ms != 0)
        rc = prolong(pool, ticket, chosen.hold_ms, err);
    if (rc == 0)
        *out = ticket;
    return rc;
}

gpupool_status gpupool_open(gpupool *pool, const gpupool_ticket *ticket, void **out, size_t *size)
{
    struct error *err = thread_error();
    struct opened_info info;

    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;
    if (!ticket || !out)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_open() was given no %s",
                         ticket ? "place for the pointer" : "ticket");
    notes_count_ticket(pool);
    rc = opens_open(allocator_of(pool), ticket, &info, err);
    if (rc != 0)
        return rc;
    *out = pointer_to(info.address);
    if (size)
        *size = info.size;
    return GPUPOOL_OK;
}

gpupool_status gpupool_ipc_handle(gpupool *pool, void *ptr, gpupool_ipc_info *out)
{
    struct error *err = thread_error();
    struct holding holding;
    struct place place;

    int rc = find_holding(pool, ptr, out, &holding, err);
    if (rc != 0)
        return rc;
    const struct mapping *mapping = holding.info.grant.mapping;
    if (mapping->kind != NODE_IPC)
        return error_set(err, GPUPOOL_E_INVALID, "%p has no IPC handle: %s", ptr,
                         mapping->kind == NODE_HOST ? "it is host memory"
                                                    : "it travelled as a VMM descriptor; set sharing = ipc");
    rc = shares_check_run(pool, holding.info.grant.run, err);
    if (rc == 0)
        rc = stream_finish(holding.info.shelf->gpu, NULL, err);
    if (rc != 0)
        return rc;

    if (holding.opened) {
        opens_taint(allocator_of(pool), holding.info.address);
    } else if (place_lock(&allocator_of(pool)->directory, holding.info.address, &place)) {
        place.lease->tainted = true;
        place_unlock(&place);
    }
    *out =
        (gpupool_ipc_info){.offset = holding.info.address - (uintptr_t)mapping->view.base, .size = holding.info.size};
    memcpy(out->handle, mapping->handle.ipc, sizeof(out->handle));
    return GPUPOOL_OK;
}

void gpupool_ticket_format(const gpupool_ticket *ticket, char out[GPUPOOL_TICKET_TEXT_SIZE])
{
    if (!out)
        return;
    *out = '\0';
    for (size_t i = 0; ticket && i < sizeof(ticket->bytes); i++)
        snprintf(out + 2 * i, 3, "%02x", ticket->bytes[i]);
}

gpupool_status gpupool_ticket_parse(const char *text, gpupool_ticket *out)
{
    char quoted[128];

    if (!text || !out)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "gpupool_ticket_parse() was given a NULL pointer");
    if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
        text += strlen(BYTE_ORDER_MARK);
    text += strspn(text, WHITE_SPACE);

    size_t digits = strspn(text, "0123456789abcdefABCDEF");
    const char *rest = text + digits + strspn(text + digits, WHITE_SPACE);
    if (digits != 2 * sizeof(out->bytes) || *rest)
        return error_set(thread_error(), GPUPOOL_E_INVALID, "\"%s\" is no ticket, which is %zu hexadecimal digits",
                         text_printable(quoted, sizeof(quoted), text), 2 * sizeof(out->bytes));
    for (size_t i = 0; i < sizeof(out->bytes); i++)
        out->bytes[i] = (uint8_t)strtoul((char[]){text[2 * i], text[2 * i + 1], '\0'}, NULL, 16);
    return GPUPOOL_OK;
}
