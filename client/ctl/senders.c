#include "client/ctl/senders.h"

#include <inttypes.h>
#include <stdlib.h>

#include "client/ctl/figures.h"
#include "client/ctl/tenants.h"

static uint64_t total_bytes(const Wire__Sender *sender)
{
    return usage_total(sender->usage, sender->n_usage);
}

static const char *state_name(const Wire__Sender *sender)
{
    return sender->connected ? "connected" : "gone";
}

static int larger_first(const void *left, const void *right)
{
    const Wire__Sender *a = *(Wire__Sender *const *)left, *b = *(Wire__Sender *const *)right;

    if (total_bytes(a) != total_bytes(b))
        return total_bytes(a) > total_bytes(b) ? -1 : 1;
    return (a->session > b->session) - (a->session < b->session);
}

void senders_sort(Wire__Clients *clients)
{
    if (clients->n_senders > 1)
        qsort((void *)clients->senders, clients->n_senders, sizeof(Wire__Sender *), larger_first);
}

static json_t *sender_json(const Wire__Sender *sender)
{
    json_t *object = json_object();

    json_set_id(object, "session", sender->session);
    json_set_number(object, "uid", sender->uid);
    json_set_text(object, "user", user_text(sender->uid).chars);
    json_set_number(object, "pid", sender->pid);
    json_set_text(object, "label", sender->label);
    json_set_text(object, "command", sender->command);
    json_set_text(object, "state", state_name(sender));
    json_set_number(object, "tickets", sender->tickets);
    json_set_number(object, "age_ms", sender->age_ms);
    json_set_number(object, "bytes", total_bytes(sender));
    json_t *devices = json_set_array(object, "devices");
    for (size_t i = 0; i < sender->n_usage; i++) {
        json_t *device = json_object();
        json_set_text(device, "name", sender->usage[i]->device);
        json_set_number(device, "bytes", sender->usage[i]->bytes);
        json_push(devices, device);
    }
    return object;
}

json_t *senders_json(const Wire__Clients *clients)
{
    json_t *array = must(json_array());

    for (size_t i = 0; i < clients->n_senders; i++)
        json_push(array, sender_json(clients->senders[i]));
    return array;
}

static void add_devices_cell(struct table *table, const Wire__Sender *sender)
{
    char names[256] = "-";
    size_t length = 0;

    for (size_t i = 0; i < sender->n_usage && length < sizeof(names); i++)
        length +=
            (size_t)snprintf(names + length, sizeof(names) - length, "%s%s", i ? "," : "", sender->usage[i]->device);
    table_cell(table, "%s", names);
}

void senders_print(const Wire__Clients *clients)
{
    if (clients->n_senders == 0)
        return;
    puts("\nHeld tickets, sent and not yet received; `gpupoolctl release --tickets` drops them:");

    struct table table = table_new(">SENDER,USER,STATE,>TICKETS,>OLDEST,>SIZE,DEVICE,LABEL,~COMMAND");
    for (size_t i = 0; i < clients->n_senders; i++) {
        const Wire__Sender *sender = clients->senders[i];
        table_cell(&table, "%u", sender->pid);
        table_cell(&table, "%s", user_text(sender->uid).chars);
        table_cell(&table, "%s", state_name(sender));
        table_cell(&table, "%" PRIu64, sender->tickets);
        table_cell(&table, "%s", age_text(sender->age_ms).chars);
        table_size(&table, total_bytes(sender));
        add_devices_cell(&table, sender);
        table_cell(&table, "%s", sender->label);
        table_cell(&table, "%s", sender->command);
    }
    table_print(&table, stdout, 0);
}
