/* An intrusive, circular, doubly linked list. A link that is on no list points at itself. */
#pragma once

#include "common/base.h"

struct list {
    struct list *prev, *next;
};

static inline void list_init(struct list *list)
{
    list->prev = list->next = list;
}

static inline bool list_is_empty(const struct list *list)
{
    return list->next == list;
}

static inline void list_append(struct list *list, struct list *link)
{
    link->prev = list->prev;
    link->next = list;
    list->prev->next = link;
    list->prev = link;
}

/* Harmless on a link that is on no list. */
static inline void list_remove(struct list *link)
{
    link->prev->next = link->next;
    link->next->prev = link->prev;
    list_init(link);
}

/* Unlinks and returns the first link of a list that is not empty. */
static inline struct list *list_shift(struct list *list)
{
    struct list *first = list->next;

    list->next = first->next;
    first->next->prev = list;
    list_init(first);
    return first;
}

#define list_first(list, type, member) container_of((list)->next, type, member)
#define list_pop(list, type, member) container_of(list_shift(list), type, member)

/* The element after `link`, or NULL. The head lies in no element, so it must not be turned into a pointer to one. */
static inline void *list_after(const struct list *list, const struct list *link, size_t member_offset)
{
    return link->next == list ? NULL : (char *)link->next - member_offset;
}

/* Declares `item` as a pointer to each element in turn. */
#define list_for_each(type, item, list, member)                                                                        \
    for (type *item = list_after(list, list, offsetof(type, member)); item;                                            \
         (item) = list_after(list, &(item)->member, offsetof(type, member)))

/* The same, and the body may remove or free `item`, but no other element. */
#define list_for_each_safe(type, item, list, member)                                                                   \
    for (type *item = list_after(list, list, offsetof(type, member)), *item##_next;                                    \
         (item) && (item##_next = list_after(list, &(item)->member, offsetof(type, member)), true);                    \
         (item) = item##_next)
