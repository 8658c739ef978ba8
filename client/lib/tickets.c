#include <gpupool/binding.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/find.h"
#include "client/lib/session/options.h"
#include "client/lib/session/ticket_page.h"
#include "client/lib/ticket/prolong.h"
#include "client/lib/ticket/share.h"
#include "client/lib/upkeep.h"
#include "common/text.h"

#define WHITE_SPACE " \t\n\v\f\r"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static int find_holding(gpupool *pool, void *ptr, const void *out, struct holding *holding, struct error *err)
{
    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;
    if (!ptr || !out)
        return error_set(err, GPUPOOL_E_INVALID, "%s",
                         ptr ? "the call was given no place for its result"
                             : "NULL cannot be shared; an allocation of 0 bytes has no memory");
    return holding_find(pool, (uintptr_t)ptr, holding, err);
}

static int check_hold_ms(int64_t hold_ms, struct error *err)
{
    if (hold_ms < -1)
        return error_set(err, GPUPOOL_E_INVALID, "hold_ms is %lld; give 0 for no hold, a time, or -1 for no deadline",
                         (long long)hold_ms);
    return 0;
}

gpupool_status gpupool_share(gpupool *pool, void *ptr, const gpupool_share_options *options, gpupool_ticket *out)
{
    struct error *err = thread_error();
    gpupool_share_options chosen;
    struct holding holding;

    int rc = find_holding(pool, ptr, out, &holding, err);
    if (rc == 0)
        rc = options_read(&chosen, sizeof(chosen), options, err);
    if (rc == 0)
        rc = check_hold_ms(chosen.hold_ms, err);
    if (rc == 0)
        rc = stream_await(holding.allocator->gpu, chosen.stream, err);
    if (rc == 0)
        rc = ticket_page_ensure(pool, err);
    if (rc != 0)
        return rc;

    gpupool_ticket ticket = holding.opened.ticket;
    if (holding.opened.attachment)
        rc = shares_check_generation(pool, holding.grant.generation, err);
    else if ((rc = shares_ticket(pool, holding.address, &ticket, err)) == GPUPOOL_E_INVALID)
        rc = refuse_pointer(pool, holding.address, err);
    if (rc == 0 && chosen.hold_ms != 0)
        rc = prolong(pool, &(gpupool_hold_options){.ticket = &ticket, .hold_ms = chosen.hold_ms}, NULL, err);
    if (rc == 0)
        *out = ticket;
    return rc;
}

gpupool_status gpupool_hold(gpupool *pool, const gpupool_hold_options *options, uint64_t *out)
{
    struct error *err = thread_error();
    gpupool_hold_options chosen;

    int rc = context_check(pool, err);
    if (rc == 0)
        rc = options_read(&chosen, sizeof(chosen), options, err);
    if (rc == 0)
        rc = check_hold_ms(chosen.hold_ms, err);
    if (rc != 0)
        return rc;
    if (!out || !chosen.ticket == !chosen.bundle || (chosen.flags & ~(GPUPOOL_HOLD_WATCH | GPUPOOL_HOLD_RENEW)))
        return error_set(err, GPUPOOL_E_INVALID,
                         "gpupool_hold() needs either a ticket or a bundle, known flags, and a place for the id");
    return prolong(pool, &chosen, out, err);
}

void gpupool_end_hold(gpupool *pool, uint64_t id)
{
    if (pool && !pool->forked)
        rpc_release(pool, id, 0);
}

static int open_ticket(gpupool *pool, const gpupool_ticket *ticket, bool catch_up, void **out, size_t *size)
{
    struct error *err = thread_error();
    struct opened_info info;

    int rc = context_check(pool, err);
    if (rc != 0)
        return rc;
    if (!ticket || !out)
        return error_set(err, GPUPOOL_E_INVALID, "gpupool_open() was given no %s",
                         ticket ? "place for the pointer" : "ticket");
    rc = ticket_page_ensure(pool, err);
    if (rc == 0)
        rc = opens_open(pool, ticket, &info, err);
    if (rc != 0)
        return rc;
    /* Only now is it known to be a GPU's call. It has its reference, so all that can end it is an interrupt. */
    if (catch_up && info.allocator->gpu && upkeep_catch_up(pool, err) == GPUPOOL_E_INTERRUPTED) {
        opens_end(pool, info.address, &(struct order){.id = ORDER_NONE});
        return GPUPOOL_E_INTERRUPTED;
    }
    *out = pointer_to(info.address);
    if (size)
        *size = info.size;
    return GPUPOOL_OK;
}

gpupool_status gpupool_open(gpupool *pool, const gpupool_ticket *ticket, void **out, size_t *size)
{
    return open_ticket(pool, ticket, true, out, size);
}

gpupool_status gpupool_open_only(gpupool *pool, const gpupool_ticket *ticket, void **out, size_t *size)
{
    return open_ticket(pool, ticket, false, out, size);
}

gpupool_status gpupool_ipc_handle(gpupool *pool, void *ptr, gpupool_ipc_info *out)
{
    struct error *err = thread_error();
    struct holding holding;
    struct locked_range locked;

    int rc = find_holding(pool, ptr, out, &holding, err);
    if (rc != 0)
        return rc;
    const struct mapping *mapping = holding.grant.mapping;
    if (mapping->kind != NODE_IPC)
        return error_set(err, GPUPOOL_E_INVALID, "%p has no IPC handle: %s", ptr,
                         mapping->kind == NODE_HOST
                             ? "it is host memory"
                             : "it travelled as a VMM descriptor; set sharing = ipc in the context's options");
    rc = shares_check_generation(pool, holding.grant.generation, err);
    if (rc == 0)
        rc = stream_await(holding.allocator->gpu, NULL, err);
    if (rc != 0)
        return rc;

    if (holding.opened.attachment) {
        holding.opened.attachment->tainted = true;
    } else if (range_lock(&pool->allocators->directory, holding.address, &locked)) {
        locked.lease->tainted = true;
        range_unlock(&locked);
    }
    *out = (gpupool_ipc_info){.offset = holding.address - (uintptr_t)mapping->view.base, .size = holding.size};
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
