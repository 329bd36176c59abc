/*
 * Dropping a name takes the directory's lock, and dropping a page the page's, and their holder may be waiting for the
 * very change that is waiting for us. So each runs on a thread of its own (notifier.h), and the recall goes on without
 * it at a deadline.
 */
#include "fs/fuse/notify.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "fs/base/clock.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/notifier.h"
#include "fs/loop/loop.h"

#define RETRY_NS NS_PER_MS
#define PAGES_NS (5 * NS_PER_S)
#define ARRIVAL_NS NS_PER_S
/* Drops that are held up leave these to sizes. */
#define RAISING_THREADS 2

struct notice {
	unsigned int refs;
	bool done;
	struct waitq ended;
	int64_t expires_ns;
	struct invalidation what;
};

static unsigned int nr_threads;
static struct waitq thread_ended;
/* Chosen at random, so that it is no name of the user's. */
static char prefix[48];

static void put(struct notice *notice)
{
	if (!--notice->refs)
		free(notice);
}

static void deliver(void *arg)
{
	struct notice *notice = arg;

	while (nr_threads >= NOTIFIER_THREADS - (notice->what.kind == RAISE_SIZE ? 0 : RAISING_THREADS))
		waitq_wait(&thread_ended, NO_DEADLINE);
	if (monotonic_ns() < notice->expires_ns) {
		nr_threads++;
		notifier_send(&notice->what);
		nr_threads--;
		waitq_wake_all(&thread_ended);
	}
	notice->done = true;
	waitq_wake_all(&notice->ended);
	put(notice);
}

/* `model` gets the answer. */
static bool post(struct notice *model, const char *name, int64_t deadline_ns)
{
	struct notice *notice = xmalloc(sizeof(*notice));
	bool done;

	*notice = *model;
	notice->refs = 2;
	memcpy(notice->what.name, name, strnlen(name, sizeof(notice->what.name) - 1));
	fiber_spawn(deliver, notice);
	while (!notice->done && !waitq_wait(&notice->ended, deadline_ns))
		continue;
	done = notice->done;
	model->what.len = notice->what.len;
	model->what.err = notice->what.err;
	put(notice);
	return done;
}

bool notify_drop_entry(uint64_t dir_id, const char *name, int64_t deadline_ns)
{
	return post(&(struct notice){ .what = { .ino = dir_id, .kind = DROP_NAME }, .expires_ns = deadline_ns }, name,
		    deadline_ns);
}

bool notify_drop_name(uint64_t dir, const char *name, int64_t deadline_ns)
{
	return notify_drop_entry(alias_cached(dir), name, deadline_ns);
}

void notify_drop_name_soon(uint64_t dir, const char *name)
{
	post(&(struct notice){ .what = { .ino = alias_cached(dir), .kind = DROP_NAME }, .expires_ns = NO_DEADLINE },
	     name, monotonic_ns());
}

bool notify_drop_pages(uint64_t ino, uint64_t offset, uint64_t len)
{
	return post(&(struct notice){ .what = { .ino = ino, .offset = offset, .len = len }, .expires_ns = NO_DEADLINE },
		    "", awake_ns() + PAGES_NS);
}

void notify_drop_attr(uint64_t ino)
{
	uint32_t mark;

	while (inode_table_may_be_cached(ino, &mark)) {
		uint64_t node_id = alias_cached(ino);
		int err;

		blocking_begin(BLOCKING_BRIEF);
		err = device_drop_inode(node_id, -1, 0);
		blocking_end();
		if (!err)
			inode_table_dropped(ino, mark);
		/* Either the kernel has evicted it, and will say so, or it has yet to take in our last reply. */
		if (err != -ENOENT || inode_table_arriving_until_ns(ino) <= monotonic_ns())
			break;
		fiber_sleep(RETRY_NS);
	}
}

void notify_raise_size(uint64_t ino, uint64_t size)
{
	const int64_t began_ns = awake_ns();

	while (known_size(ino)) {
		struct notice notice = { .what = { .ino = ino, .len = size, .kind = RAISE_SIZE },
					 .expires_ns = NO_DEADLINE };

		/* With -ENOENT, the kernel has yet to take in our reply to a create. */
		if (!post(&notice, "", began_ns + PAGES_NS) || notice.what.err != -ENOENT ||
		    awake_ns() > began_ns + ARRIVAL_NS)
			break;
		fiber_sleep(RETRY_NS);
	}
}

bool notify_look_at(const char *path, int64_t deadline_ns, uint64_t *size)
{
	struct notice notice = { .what.kind = LOOK_AT, .expires_ns = NO_DEADLINE };
	const bool done = post(&notice, path, deadline_ns);

	*size = notice.what.len;
	return done;
}

bool notify_look_at_inode(uint64_t ino, unsigned int variant, int64_t deadline_ns, uint64_t *size)
{
	uint64_t key[2];
	char *path;
	bool looked;

	if (!*prefix && getrandom(key, sizeof(key), 0) != sizeof(key))
		return false;
	if (!*prefix)
		snprintf(prefix, sizeof(prefix), ".stagefs-%016" PRIx64 "%016" PRIx64 "-", key[0], key[1]);
	path = xasprintf("%s/%s%" PRIu64 "-%u", job.root_path, prefix, ino, variant);
	looked = notify_look_at(path, deadline_ns, size);
	free(path);
	return looked;
}

uint64_t notify_named_inode(uint64_t dir, const char *name)
{
	if (dir != ROOT_INO || !*prefix || strncmp(name, prefix, strlen(prefix)) != 0)
		return 0;
	return strtoull(name + strlen(prefix), NULL, 10);
}

void notify_wait_idle(int64_t deadline_ns)
{
	while (nr_threads && !waitq_wait(&thread_ended, deadline_ns))
		continue;
}
