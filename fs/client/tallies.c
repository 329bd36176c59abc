#include "fs/client/tallies.h"

#include <sodium.h>
#include <stdatomic.h>
#include <sys/shm.h>

#include "fs/cluster/counters.h"

/* Tally 0 is of no file: all handles share it for which none is left. */
static struct {
	struct grant_tallies *shared;
	int id;
	uint64_t inos[GRANT_NR_TALLIES]; /* 0 if it is free */
	uint16_t freed[GRANT_NR_TALLIES];
	uint16_t nr_freed, last_used;
} tallies = { .id = -1 };

static void attach(void)
{
	const int id = shmget(IPC_PRIVATE, sizeof(*tallies.shared), 0600);
	void *memory;

	if (id < 0)
		return;
	memory = shmat(id, NULL, 0);
	/* Linux lets others attach it for as long as we have it. */
	shmctl(id, IPC_RMID, NULL);
	if ((intptr_t)memory == -1)
		return;
	tallies.shared = memory;
	tallies.id = id;
	randombytes_buf(&tallies.shared->cookie, sizeof(tallies.shared->cookie));
}

static void collect(uint16_t index)
{
	struct grant_tally *tally = &tallies.shared->each[index];

	for (int write = 0; write < 2; write++)
		if (tally->calls[write] || tally->bytes[write])
			counters_preload(tallies.inos[index], write, atomic_exchange(&tally->calls[write], 0),
					 atomic_exchange(&tally->bytes[write], 0));
}

void tally_describe(struct handle *handle, struct grant *grant)
{
	if (!tallies.shared)
		attach();
	grant->tallies_id = tallies.id;
	if (!tallies.shared)
		return;
	if (!handle->tally && (tallies.nr_freed || tallies.last_used < GRANT_NR_TALLIES - 1)) {
		handle->tally = tallies.nr_freed ? tallies.freed[--tallies.nr_freed] : ++tallies.last_used;
		tallies.inos[handle->tally] = handle->file->ino;
	}
	/* For the timeline. */
	collect(handle->tally);
	grant->tallies_cookie = tallies.shared->cookie;
	grant->tally = handle->tally;
}

void tally_end(struct handle *handle)
{
	if (!handle->tally)
		return;
	collect(handle->tally);
	tallies.inos[handle->tally] = 0;
	tallies.freed[tallies.nr_freed++] = handle->tally;
}

void tallies_collect(void)
{
	for (uint16_t index = 0; tallies.shared && index <= tallies.last_used; index++)
		collect(index);
}
