/* Semaphores and wait groups. */
#include "staging/copy/wait_group.h"

#include <stdlib.h>

struct group_task {
	struct wait_group *group;
	struct semaphore *limit; /* may be NULL */
	void (*fn)(void *arg);
	void *arg;
};

void semaphore_down(struct semaphore *limit)
{
	while (!limit->free)
		waitq_wait(&limit->queue, NO_DEADLINE);
	limit->free--;
}

void semaphore_up(struct semaphore *limit)
{
	limit->free++;
	waitq_wake_one(&limit->queue);
}

static void run_task(void *arg)
{
	struct group_task *task = arg;

	task->fn(task->arg);
	if (task->limit)
		semaphore_up(task->limit);
	if (!--task->group->running)
		waitq_wake_all(&task->group->done);
	free(task);
}

void wait_group_start(struct wait_group *group, struct semaphore *limit, void (*fn)(void *arg), void *arg)
{
	struct group_task *task = xmalloc(sizeof(*task));

	if (limit)
		semaphore_down(limit);
	*task = (struct group_task){ group, limit, fn, arg };
	group->running++;
	fiber_spawn(run_task, task);
}

void wait_group_start_or_run(struct wait_group *group, struct semaphore *limit, void (*fn)(void *arg), void *arg)
{
	struct wait_group alone = { 0 };

	if (limit->free) {
		wait_group_start(group, limit, fn, arg);
		return;
	}
	wait_group_start(&alone, NULL, fn, arg);
	wait_group_wait(&alone);
}

void wait_group_wait(struct wait_group *group)
{
	while (group->running)
		waitq_wait(&group->done, NO_DEADLINE);
}
