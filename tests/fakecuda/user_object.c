#include "tests/fakecuda/user_object.h"

#include <limits.h>
#include <stdlib.h>

#include "tests/fakecuda/handle.h"

struct user_object {
    uint64_t handle;
    uint64_t own, of_graphs; /* references */
    CUhostFn destructor;
    void *argument;
    struct queue *ending; /* runs the destructor, on the thread of host functions */
};

/* What one graph has of one object. */
struct graph_hold {
    struct user_object *object;
    uint64_t references;
    struct graph_hold *next;
};

static struct handles objects = HANDLES("user object", 10);

static void end_if_unused(struct user_object *object)
{
    if (object->own > 0 || object->of_graphs > 0)
        return;
    struct operation call = {.kind = OPERATION_HOST_FUNCTION, .function = object->destructor};
    call.argument = object->argument;
    queue_submit(object->ending, operation_new(&call, NULL));
    queue_unref(object->ending);
    handle_free(&objects, object->handle);
    free(object);
}

static struct graph_hold *hold_of(struct graph *graph, struct user_object *object)
{
    struct graph_hold *hold = graph->holds;
    while (hold && hold->object != object)
        hold = hold->next;
    if (!hold) {
        hold = zalloc(sizeof(*hold));
        *hold = (struct graph_hold){.object = object, .next = graph->holds};
        graph->holds = hold;
    }
    return hold;
}

static void take(struct graph *graph, struct user_object *object, uint64_t count)
{
    hold_of(graph, object)->references += count;
    object->of_graphs += count;
}

/* A hold without references may name an object that has ended, so nothing follows its pointer. */
static void give_up(const struct graph *graph, struct graph_hold *hold, uint64_t count)
{
    if (count == 0)
        return;
    if (graph->launched_on)
        queue_wait_for(hold->object->ending, graph->launched_on, graph->launch_count);
    hold->references -= count;
    hold->object->of_graphs -= count;
    end_if_unused(hold->object);
}

void user_objects_copy(struct graph *to, const struct graph *from)
{
    for (const struct graph_hold *hold = from->holds; hold; hold = hold->next) {
        if (hold->references > 0)
            take(to, hold->object, hold->references);
    }
}

void user_objects_release(struct graph *graph)
{
    for (struct graph_hold *hold; (hold = graph->holds); free(hold)) {
        graph->holds = hold->next;
        give_up(graph, hold, hold->references);
    }
}

static CUresult find(CUuserObject handle, unsigned count, struct user_object **out)
{
    *out = handle_get(&objects, (uintptr_t)handle);
    return *out && count > 0 && count <= INT_MAX ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuUserObjectCreate(CUuserObject *out, void *argument, CUhostFn destructor, unsigned count, unsigned flags)
{
    static struct context no_context;
    ENTER(NEEDS_INIT);
    REQUIRE(out && destructor && count > 0 && count <= INT_MAX && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC,
            CUDA_ERROR_INVALID_VALUE);
    struct user_object *object = zalloc(sizeof(*object));
    *object = (struct user_object){.own = count, .destructor = destructor, .argument = argument};
    object->ending = queue_new(&no_context, QUEUE_NON_BLOCKING);
    object->handle = handle_new(&objects, object);
    *out = as_pointer(object->handle);
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRetain(CUuserObject handle, unsigned count)
{
    ENTER(NEEDS_INIT);
    struct user_object *object = NULL;
    TRY(find(handle, count, &object));
    object->own += count;
    return CUDA_SUCCESS;
}

CUresult cuUserObjectRelease(CUuserObject handle, unsigned count)
{
    ENTER(NEEDS_INIT);
    struct user_object *object = NULL;
    TRY(find(handle, count, &object));
    REQUIRE(count <= object->own, CUDA_ERROR_INVALID_VALUE);
    object->own -= count;
    end_if_unused(object);
    return CUDA_SUCCESS;
}

CUresult cuGraphRetainUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count, unsigned flags)
{
    ENTER(NEEDS_INIT);
    struct graph *graph = NULL;
    struct user_object *object = NULL;
    TRY(graph_find(graph_handle, &graph));
    TRY(find(handle, count, &object));
    REQUIRE(flags == 0 || (flags == CU_GRAPH_USER_OBJECT_MOVE && count <= object->own), CUDA_ERROR_INVALID_VALUE);
    object->own -= flags ? count : 0;
    take(graph, object, count);
    return CUDA_SUCCESS;
}

CUresult cuGraphReleaseUserObject(CUgraph graph_handle, CUuserObject handle, unsigned count)
{
    ENTER(NEEDS_INIT);
    struct graph *graph = NULL;
    struct user_object *object = NULL;
    TRY(graph_find(graph_handle, &graph));
    TRY(find(handle, count, &object));
    struct graph_hold *hold = hold_of(graph, object);
    REQUIRE(count <= hold->references, CUDA_ERROR_INVALID_VALUE);
    give_up(graph, hold, count);
    return CUDA_SUCCESS;
}
