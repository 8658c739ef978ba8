#include "client/lib/session/ticket_page.h"

#include "common/presence_file.h"

static bool has_page(struct connection *connection)
{
    pthread_mutex_lock(&connection->lock);
    bool has = connection->notes.page != NULL;
    pthread_mutex_unlock(&connection->lock);
    return has;
}

static int map_presence(struct connection *connection, int fd, struct error *err)
{
    void *mapping = presence_file_map(fd);

    if (!mapping)
        return error_errno(err, "cannot map the daemon's presence file");
    int rc = connection_keep_mapping(connection, mapping, err);
    if (rc != 0)
        presence_file_unmap(mapping);
    return rc;
}

static int ask(gpupool *pool, struct error *err)
{
    struct connection *connection = pool->connection;
    struct call call = {CALL_INIT};
    Wire__Empty empty = WIRE__EMPTY__INIT;

    call.request.body_case = WIRE__REQUEST__BODY_NOTES;
    call.request.notes = &empty;
    int rc = rpc_call(pool, &call, err);
    if (rc != 0)
        return rc;
    rc = call.n_reply_fds == 2 ? map_presence(connection, call.reply_fds[1], err)
                               : error_set(err, GPUPOOL_E_PROTOCOL, "the daemon sent no page of notes");
    pthread_mutex_lock(&connection->lock);
    /* If the connection has ended since, so have its leases, and sharing one of them fails by itself. */
    if (rc == 0 && connection->up && connection->generation == call.generation &&
        !notes_open(&connection->notes, call.reply_fds[0]))
        rc = error_errno(err, "cannot map the daemon's page of notes");
    pthread_mutex_unlock(&connection->lock);
    call_end(&call);
    return rc;
}

int ticket_page_ensure(gpupool *pool, struct error *err)
{
    struct connection *connection = pool->connection;

    if (has_page(connection))
        return 0;
    pthread_mutex_lock(&connection->notes_lock);
    int rc = has_page(connection) ? 0 : ask(pool, err);
    pthread_mutex_unlock(&connection->notes_lock);
    return rc;
}

void ticket_page_take_returns(gpupool *pool, struct returns *out)
{
    pthread_mutex_lock(&pool->connection->lock);
    notes_take_returns(&pool->connection->notes, out);
    pthread_mutex_unlock(&pool->connection->lock);
}
