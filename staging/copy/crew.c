/* Semaphores and groups of fibers: see crew.h. */
#include "staging/copy/crew.h"

#include <stdlib.h>

struct member {
	struct crew *crew;
	struct slots *slots; /* may be NULL */
	void (*fn)(void *arg);
	void *arg;
};

void slots_take(struct slots *slots)
{
	while (!slots->free)
		waitq_wait(&slots->queue, NO_DEADLINE);
	slots->free--;
}

void slots_give(struct slots *slots)
{
	slots->free++;
	waitq_wake_one(&slots->queue);
}

static void run_member(void *arg)
{
	struct member *member = arg;

	member->fn(member->arg);
	if (member->slots)
		slots_give(member->slots);
	if (!--member->crew->running)
		waitq_wake_all(&member->crew->done);
	free(member);
}

void crew_start(struct crew *crew, struct slots *slots, void (*fn)(void *arg), void *arg)
{
	struct member *member = xmalloc(sizeof(*member));

	if (slots)
		slots_take(slots);
	*member = (struct member){ crew, slots, fn, arg };
	crew->running++;
	fiber_spawn(run_member, member);
}

void crew_start_or_run(struct crew *crew, struct slots *slots, void (*fn)(void *arg), void *arg)
{
	struct crew alone = { 0 };

	if (slots->free) {
		crew_start(crew, slots, fn, arg);
		return;
	}
	crew_start(&alone, NULL, fn, arg);
	crew_wait(&alone);
}

void crew_wait(struct crew *crew)
{
	while (crew->running)
		waitq_wait(&crew->done, NO_DEADLINE);
}
