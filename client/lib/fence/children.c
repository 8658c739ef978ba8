#include "client/lib/fence/children.h"

#include <stdlib.h>

#include "client/lib/session/fork.h"
#include "common/presence_file.h"

struct child {
    struct list link;
    uint32_t number;
    int presence; /* a file that it has mapped; see common/presence_file.h */
};

struct child_numbers child_numbers;

static struct {
    pthread_mutex_t lock;    /* held across a fork */
    struct list living;      /* the oldest first */
    uint32_t last_unwatched; /* for want of a descriptor; it and those before it are taken to live for good */
    unsigned n_queues;
    uint32_t last_forked; /* becomes the stamp only after the fork, as the child has what is allocated until then */
    void *mapping;        /* for the child that is being forked */
} children = {.lock = PTHREAD_MUTEX_INITIALIZER, .living = {&children.living, &children.living}};

/* With the lock held. */
static void forget_ended(void)
{
    uint32_t last = children.last_unwatched;

    list_for_each_safe(struct child, child, &children.living, link) {
        if (presence_file_is_mapped(child->presence)) {
            last = (uint32_t)max_u64(last, child->number);
            continue;
        }
        list_remove(&child->link);
        fd_close(child->presence);
        free(child);
    }
    child_numbers.last_living = last;
}

void children_look(void)
{
    pthread_mutex_lock(&children.lock);
    forget_ended();
    pthread_mutex_unlock(&children.lock);
}

static bool watch(uint32_t number)
{
    struct child *child = malloc(sizeof(*child));

    if (!child)
        return false;
    fork_defer();
    *child = (struct child){.number = number, .presence = fd_track(presence_file_new())};
    fork_allow();
    children.mapping = child->presence < 0 ? NULL : presence_file_map(child->presence);
    if (!children.mapping) {
        fd_close(child->presence);
        free(child);
        return false;
    }
    list_append(&children.living, &child->link);
    return true;
}

static void before_fork(void)
{
    pthread_mutex_lock(&children.lock);
    if (children.n_queues == 0)
        return;
    forget_ended();
    uint32_t number = child_numbers.last + 1;
    if (!watch(number))
        children.last_unwatched = number;
    child_numbers.last_living = children.last_forked = number;
}

static void in_parent(void)
{
    child_numbers.last = children.last_forked;
    presence_file_unmap(children.mapping);
    children.mapping = NULL;
    pthread_mutex_unlock(&children.lock);
}

/* The mapping stays. The descriptors have been closed, and the parent's queues are never used here. */
static void in_child(void)
{
    while (!list_is_empty(&children.living))
        free(list_pop(&children.living, struct child, link));
    child_numbers.last = children.last_forked;
    child_numbers.last_living = children.last_unwatched = children.n_queues = 0;
    children.mapping = NULL;
    pthread_mutex_unlock(&children.lock);
}

/* The oldest living child that has the waiter's range, or 0. */
static uint32_t find_holder(const struct waiter *waiter)
{
    uint32_t holder = 0;

    pthread_mutex_lock(&children.lock);
    if (waiter->first_child <= children.last_unwatched)
        holder = (uint32_t)min_u64(waiter->last_child, children.last_unwatched);
    list_for_each(struct child, child, &children.living, link)
        if (!holder && child->number >= waiter->first_child && child->number <= waiter->last_child)
            holder = child->number;
    pthread_mutex_unlock(&children.lock);
    return holder >= waiter->first_child ? holder : 0;
}

/* With the queue locked. Waiters are grouped by child, so that a child's end costs nothing for the others'. */
static void place(struct child_queue *queue, struct waiter *waiter)
{
    waiter->first_child = find_holder(waiter);
    if (waiter->first_child == 0) {
        waiter->done(waiter);
        queue->count--;
        return;
    }
    list_init(&waiter->followers);
    list_for_each(struct waiter, leader, &queue->leaders, link) {
        if (leader->first_child == waiter->first_child) {
            list_append(&leader->followers, &waiter->link);
            return;
        }
    }
    list_append(&queue->leaders, &waiter->link);
}

static void move_group(struct waiter *leader, struct list *to)
{
    list_remove(&leader->link);
    list_append(to, &leader->link);
    while (!list_is_empty(&leader->followers))
        list_append(to, list_shift(&leader->followers));
}

void child_queue_poll(struct child_queue *queue)
{
    struct list released;

    if (queue->count == 0)
        return;
    children_look();
    list_init(&released);
    pthread_mutex_lock(&queue->lock);
    list_for_each_safe(struct waiter, leader, &queue->leaders, link)
        if (find_holder(leader) != leader->first_child)
            move_group(leader, &released);
    while (!list_is_empty(&released))
        place(queue, list_pop(&released, struct waiter, link));
    pthread_mutex_unlock(&queue->lock);
}

void child_queue_add(struct child_queue *queue, struct waiter *waiter, uint32_t stamp)
{
    if (stamp >= children_safe_stamp()) {
        waiter->done(waiter);
        return;
    }
    waiter->first_child = stamp + 1;
    waiter->last_child = children_safe_stamp();
    pthread_mutex_lock(&queue->lock);
    size_t count = ++queue->count;
    place(queue, waiter);
    pthread_mutex_unlock(&queue->lock);
    /* The children may have ended long ago. Looking whenever the queue has doubled keeps the system calls few. */
    if ((count & (count - 1)) == 0)
        child_queue_poll(queue);
}

static atomic_bool handlers_installed;

/* Handlers that are installed later run earlier before a fork, so ours may still make a descriptor. */
static void install_handlers(void)
{
    handlers_installed = pthread_atfork(before_fork, in_parent, in_child) == 0;
}

bool child_queue_init(struct child_queue *queue)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, install_handlers);
    if (!handlers_installed)
        return false;
    *queue = (struct child_queue){.lock = PTHREAD_MUTEX_INITIALIZER};
    list_init(&queue->leaders);
    pthread_mutex_lock(&children.lock);
    children.n_queues++;
    pthread_mutex_unlock(&children.lock);
    return true;
}

void child_queue_deinit(struct child_queue *queue)
{
    struct list left;

    list_init(&left);
    list_for_each_safe(struct waiter, leader, &queue->leaders, link)
        move_group(leader, &left);
    waiters_finish(&left);
    pthread_mutex_lock(&children.lock);
    children.n_queues--;
    forget_ended();
    pthread_mutex_unlock(&children.lock);
}
