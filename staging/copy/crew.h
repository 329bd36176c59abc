/* Bounded concurrency for fibers. */
#ifndef STAGEFS_STAGING_COPY_CREW_H
#define STAGEFS_STAGING_COPY_CREW_H

#include "fs/loop/loop.h"

/* A counting semaphore. */
struct slots {
	size_t free;
	struct waitq queue;
};

void slots_take(struct slots *slots);
void slots_give(struct slots *slots);

/* Fibers that are waited for together. Zeroed, it has none. */
struct crew {
	size_t running;
	struct waitq done;
};

/* Waits for a slot, and runs fn(arg) in a fiber that holds it. */
void crew_start(struct crew *crew, struct slots *slots, void (*fn)(void *arg), void *arg);
/*
 * For work that starts more of its kind, and so could wait for ever for a slot: if there is none, this waits for
 * fn(arg) itself. It still gets a fiber of its own, so that depth does not overflow a stack.
 */
void crew_start_or_run(struct crew *crew, struct slots *slots, void (*fn)(void *arg), void *arg);
void crew_wait(struct crew *crew);

#endif
