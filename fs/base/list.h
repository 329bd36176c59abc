/* A circular list whose links live in its items. A zeroed head is an empty list, and a zeroed link is in none. */
#ifndef STAGEFS_BASE_LIST_H
#define STAGEFS_BASE_LIST_H

#include "fs/base/util.h"

struct list {
	struct list *prev, *next;
};

static inline bool list_empty(const struct list *head)
{
	return !head->next || head->next == head;
}

static inline bool list_linked(const struct list *link)
{
	return link->next != NULL;
}

/* Puts `link` before `at`: last in the list, if `at` is its head. */
static inline void list_append(struct list *at, struct list *link)
{
	if (!at->next)
		at->prev = at->next = at;
	link->prev = at->prev;
	link->next = at;
	at->prev->next = link;
	at->prev = link;
}

/* Does nothing to a link that is in no list. */
static inline void list_remove(struct list *link)
{
	if (!link->next || !link->prev)
		return;
	link->prev->next = link->next;
	link->next->prev = link->prev;
	link->prev = link->next = NULL;
}

/* The list must not be empty. Unlike list_remove(), this shows a static analyzer that the head has changed. */
static inline void list_remove_first(struct list *head)
{
	struct list *link = head->next;

	head->next = link->next;
	head->next->prev = head;
	link->prev = link->next = NULL;
}

/* The item after `link`, or NULL at the end; `offset` is where items keep their link. */
static inline void *list_item_after(const struct list *head, const struct list *link, size_t offset)
{
	return !link->next || link->next == head ? NULL : (char *)link->next - offset;
}

#define list_first(head, type, member) ((type *)list_item_after(head, head, offsetof(type, member)))
#define list_next(head, item, type, member) ((type *)list_item_after(head, &(item)->member, offsetof(type, member)))

/* Declares `item`. The body may remove it, but no other item. */
#define list_for_each(item, head, type, member)                            \
	for (type * item##_next, *(item) = list_first(head, type, member); \
	     (item) && (item##_next = list_next(head, item, type, member), true); (item) = item##_next)

#endif
