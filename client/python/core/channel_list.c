/* Listing and removing channels. */
#include "client/python/core/core.h"

static PyObject *counts_to_tuple(const gpupool_queue_counts *counts)
{
    return Py_BuildValue("KKKK", (unsigned long long)counts->waiting, (unsigned long long)counts->deliveries,
                         (unsigned long long)counts->requeued, (unsigned long long)counts->dropped);
}

static PyObject *party_to_tuple(const void *item)
{
    const gpupool_party_info *party = item;

    return Py_BuildValue(
        "KO&IIiIO&KKIKNKKN", (unsigned long long)party->id, text_from, party->label, party->pid, party->uid,
        (int)party->state, party->in_flight, text_from, party->device, (unsigned long long)party->cell_size,
        (unsigned long long)party->bytes, party->cells, (unsigned long long)party->sent, PyBool_FromLong(party->latest),
        (unsigned long long)party->received, (unsigned long long)party->skipped, counts_to_tuple(&party->queue));
}

static PyObject *channel_to_tuple(const void *item)
{
    const gpupool_channel_info *info = item;

    return Py_BuildValue("O&IIIiKKKKKNNN", text_from, info->name, info->uid, info->gid, info->mode, (int)info->delivery,
                         (unsigned long long)info->bytes, (unsigned long long)info->cells,
                         (unsigned long long)info->in_flight, (unsigned long long)info->sent,
                         (unsigned long long)info->skipped,
                         list_of(info->producers, info->n_producers, sizeof(*info->producers), party_to_tuple),
                         list_of(info->consumers, info->n_consumers, sizeof(*info->consumers), party_to_tuple),
                         counts_to_tuple(&info->queue));
}

static PyObject *core_channel_list(PyObject *module, PyObject *args)
{
    gpupool_channel_info *channels;
    struct handle *context;
    const char *name;
    size_t count;
    int failed;

    (void)module;
    if (!PyArg_ParseTuple(args, "O&z", as_context, &context, &name))
        return NULL;
    BLOCKING(failed, context->pool, gpupool_channel_list(context->pool, name, &channels, &count));
    if (failed)
        return NULL;

    PyObject *list = list_of(channels, count, sizeof(*channels), channel_to_tuple);
    gpupool_channel_list_free(channels);
    return list;
}

static PyObject *core_channel_remove(PyObject *module, PyObject *args)
{
    (void)module;
    return call_by_name(args, gpupool_channel_remove);
}

PyMethodDef channel_list_functions[] = {
    {"channel_list", core_channel_list, METH_VARARGS}, {"channel_remove", core_channel_remove, METH_VARARGS}, {0}};
