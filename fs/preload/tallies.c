#include "fs/preload/tallies.h"

#include <errno.h>
#include <stddef.h>
#include <sys/shm.h>

#include "fs/preload/system.h"

#define NR_DAEMONS 64

/* They stay until the process ends, so that a file costs no system call. */
static struct grant_tallies *_Atomic attached[NR_DAEMONS];

static struct grant_tallies *attach(const struct grant *grant)
{
	const int saved = errno;
	struct grant_tallies *tallies = shmat(grant->tallies_id, NULL, 0);

	errno = saved;
	if ((intptr_t)tallies == -1)
		return NULL;
	if (tallies->cookie == grant->tallies_cookie)
		return tallies;
	shmdt(tallies);
	return NULL;
}

struct grant_tally *tallies_find(int fd, const struct grant *grant)
{
	static struct grant_tally unread;

	for (size_t i = 0; i < NR_DAEMONS && grant->tally < GRANT_NR_TALLIES; i++) {
		struct grant_tallies *tallies = attached[i], *made = tallies ? NULL : attach(grant);

		if (!tallies && !made)
			break;
		if (made && atomic_compare_exchange_strong(&attached[i], &tallies, made))
			tallies = made;
		else if (made)
			shmdt(made);
		if (tallies->cookie == grant->tallies_cookie)
			return &tallies->each[grant->tally];
	}
	SYS(ioctl, fd, GRANT_NOTE_IOCTL, &(struct grant_note){ .kind = NOTE_UNCOUNTED });
	return &unread;
}
