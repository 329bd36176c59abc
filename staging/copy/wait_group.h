/* Bounded concurrency for fibers. */
#ifndef STAGEFS_STAGING_COPY_WAIT_GROUP_H
#define STAGEFS_STAGING_COPY_WAIT_GROUP_H

#include "fs/loop/loop.h"

/* A counting semaphore. */
struct semaphore {
	size_t free;
	struct waitq queue;
};

void semaphore_down(struct semaphore *limit);
void semaphore_up(struct semaphore *limit);

/* Fibers that are waited for together. Zeroed, it has none. */
struct wait_group {
	size_t running;
	struct waitq done;
};

/* Takes `limit`, unless that is NULL, and runs fn(arg) in a fiber that holds it. */
void wait_group_start(struct wait_group *group, struct semaphore *limit, void (*fn)(void *arg), void *arg);
/*
 * For work that starts more of its kind, and so could wait for ever for `limit`: if that is not free, this waits for
 * fn(arg) itself. It still gets a fiber of its own, so that depth does not overflow a stack.
 */
void wait_group_start_or_run(struct wait_group *group, struct semaphore *limit, void (*fn)(void *arg), void *arg);
void wait_group_wait(struct wait_group *group);

#endif
