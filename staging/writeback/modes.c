/*
 * Evicted data is read from the backing directory whatever its mode on the mount, and a plain user's daemon has only
 * the owner's rights. So the right to read and to search is lent to the owner there until the job ends: an edition's
 * stamp then has it, and what the edition was given does not.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "staging/writeback/acts_pack.h"
#include "staging/writeback/round.h"

struct loan {
	struct shadow name;
	struct given given;
	size_t path_len;
};

uint32_t mode_for_now(uint32_t mode)
{
	const uint32_t needed = S_ISDIR(mode) ? S_IRUSR | S_IXUSR : S_ISREG(mode) ? S_IRUSR : 0;

	return (mode & needed) == needed || !geteuid() ? mode : mode | needed;
}

static struct errand setting(const struct shadow *name, const struct given *given)
{
	return (struct errand){ .act = { .kind = DEED_ATTRS, .flags = DEED_MODE, .to = *name, .given = *given } };
}

void modes_lend(uint64_t ino)
{
	struct edition edition;
	struct errand errand;
	struct shadow name;

	if (!edition_latest(ino, &edition) || mode_for_now(edition.stamp.mode) == edition.stamp.mode ||
	    edition.stamp.uid != geteuid() || !shadow_of_edition(ino, edition.number, &name))
		return;
	errand = setting(&name, &edition.given);
	acts_do(&errand);
}

/* Steps on from `*at`, which is zeroed at first. */
static bool next_loan(struct edition *at, struct shadow *name)
{
	uint64_t numbers[3] = { at->ino, at->number + 1ULL, 0 };
	struct db_bytes value;

	for (round_share_loop(); shadow_seek(KEY_EDITION, numbers, &value); numbers[1]++) {
		*name = (struct shadow){ .ino = ROOT_INO, .type = S_IFDIR, .name.text = "." };
		if (edition_get(numbers[0], (uint32_t)numbers[1], at) &&
		    at->stamp.mode & mode_for_now(at->given.mode) & ~at->given.mode &&
		    (at->ino == ROOT_INO || shadow_of_edition(at->ino, at->number, name)))
			return true;
		round_share_loop();
	}
	return false;
}

bool modes_are_lent(void)
{
	struct edition edition = { 0 };
	struct shadow name;

	return geteuid() && next_loan(&edition, &name);
}

static int by_longest_path(const void *a, const void *b)
{
	const size_t left = ((const struct loan *)a)->path_len, right = ((const struct loan *)b)->path_len;

	return (left < right) - (left > right);
}

/* What has failed below a directory can be tried again only while that can be searched. */
static bool would_shut_out(const struct errand *errand)
{
	const struct round *round = errand->arg;

	return round->failed && !round->discards && S_ISDIR(errand->act.to.type) && !(errand->act.given.mode & S_IXUSR);
}

static void on_taken_back(const struct errand *errand, int err)
{
	char *path = err && err != -E_CHANGED && err != -EAGAIN ? acts_path_at(&errand->act.to) : NULL;

	if (path)
		round_trouble(errand->arg, "cannot set the mode of", path, err);
	free(path);
}

void modes_take_back(struct round *round)
{
	struct edition edition = { 0 };
	struct loan *loans = NULL;
	size_t count = 0;
	struct shadow name;

	while (geteuid() && next_loan(&edition, &name)) {
		char *path = acts_path_at(&name);

		loans = array_grow(loans, count, sizeof(*loans));
		if (path)
			loans[count++] = (struct loan){ name, edition.given, strlen(path) };
		free(path);
	}
	round_sort(loans, count, sizeof(*loans), by_longest_path);
	for (size_t i = 0; i < count; i++, round_share_loop()) {
		struct errand errand = setting(&loans[i].name, &loans[i].given);

		errand.exact_mode = true;
		errand.done = on_taken_back;
		errand.is_held = would_shut_out;
		errand.arg = round;
		if (!would_shut_out(&errand))
			acts_queue(&errand);
	}
	acts_finish();
	free(loans);
}
