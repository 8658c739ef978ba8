#include "client/ctl/commands.h"
#include "client/ctl/figures.h"
#include "client/ctl/jobs.h"
#include "client/ctl/senders.h"
#include "client/ctl/snapshot.h"

static void print_json(const Wire__Clients *clients)
{
    json_t *object = json_object();
    json_t *array = json_set_array(object, "clients");

    for (size_t i = 0; i < clients->n_clients; i++)
        json_push(array, client_json(clients->clients[i]));
    json_set(object, "senders", senders_json(clients));
    json_t *jobs = json_set_array(object, "jobs");
    for (size_t i = 0; i < clients->n_jobs; i++)
        json_push(jobs, job_json(clients->jobs[i]));
    json_print(object);
}

static void print_table(const Wire__Clients *clients, const Wire__Stats *stats)
{
    size_t rows = clients_count_rows(clients);

    if (rows == 0 && clients->n_jobs == 0)
        puts("No clients.");
    if (clients->n_jobs > 0) {
        struct table table = jobs_table(clients, jobs_count_rows(clients), true);
        table_print(&table, stdout, 0);
    }
    if (rows > 0) {
        struct table table = clients_table(clients, rows, stats, true);
        if (clients->n_jobs > 0)
            putchar('\n');
        table_print(&table, stdout, 0);
    }

    for (size_t i = 0; i < clients->n_clients; i++) {
        const Wire__Client *client = clients->clients[i];
        for (size_t d = 0; d < client->n_usage; d++)
            if (client->usage[d]->deferred_bytes > 0)
                print_line(stdout, "%s has freed %s on %s that waits for its next call of gpupool.",
                           client_name(client).chars, size_text(client->usage[d]->deferred_bytes).chars,
                           client->usage[d]->device);
    }
}

static int run_clients(struct invocation *ctl, struct error *err)
{
    struct snapshot snapshot;

    int rc = snapshot_take(ctl, false, &snapshot, err);
    if (rc != 0)
        return rc;
    if (option_given(ctl, "json")) {
        print_json(snapshot.clients);
    } else {
        print_table(snapshot.clients, snapshot.stats);
        senders_print(snapshot.clients);
        if (!rpc_session(ctl->pool).admin)
            puts("Other users' clients are shown only to root and the daemon's user.");
    }
    snapshot_end(&snapshot);
    return 0;
}

const struct command clients_command = {
    .name = "clients",
    .summary = "show who holds the memory",
    .details = "Lists the daemon's clients, the largest holder first. nvidia-smi blames the\n"
               "daemon for all pooled memory; this says whose it is. A node that several\n"
               "clients share counts in full for each. Below them are the tickets that the\n"
               "daemon holds for a receiver, by sender.\n"
               "\n"
               "Above them are the jobs of `gpupoolctl run`, the oldest first. What a client in\n"
               "a job has allocated on a GPU is a part of that job's use.\n",
    .options = {OPTION_JSON},
    .run = run_clients,
};
