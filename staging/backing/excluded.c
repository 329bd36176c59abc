/*
 * Changes to excluded names are forgotten. A name can cease to be excluded, below a directory that is renamed or by
 * other patterns at a resume, and is then noted again.
 */
#include <stdlib.h>

#include "staging/backing/round.h"

/* The sum of the --exclude patterns, if they are not those of the job so far and names are still to be noted again. */
static uint64_t new_patterns;

/* Has the names noted that may have stayed there only because they were excluded. Returns how many, or -errno. */
static int renote_spared(struct round *round, uint64_t top)
{
	uint64_t *todo = array_grow(NULL, 0, sizeof(*todo));
	size_t nr_todo = 1;
	int noted = 0, err = 0;

	for (todo[0] = top; nr_todo && !err; fiber_yield()) {
		const uint64_t dir = todo[--nr_todo];

		for (struct shadow name = { 0 }; !err && shadow_next_in(dir, &name); round_share_loop()) {
			const struct wish *wish = round_wish(round, dir, name.hash);

			if (name_is_hidden(name.name.text))
				continue;
			if (S_ISDIR(name.type)) {
				todo = array_grow(todo, nr_todo, sizeof(*todo));
				todo[nr_todo++] = name.ino;
			}
			if (!(wish && wish->seq) && survey_spares(round, &name)) {
				err = changes_renote_name(dir, name.name.text);
				noted++;
			}
		}
	}
	free(todo);
	return err ? err : noted;
}

static int renote_below(struct round *round, uint64_t dir)
{
	const int present = changes_renote(dir, true), spared = present < 0 ? present : renote_spared(round, dir);

	return spared < 0 ? spared : present + spared;
}

static int record_patterns(uint64_t sum)
{
	const struct shadow_key key = shadow_key(KEY_PATTERNS, 0, 0, 0);
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(sum));
	return db_commit();
}

int excluded_init(char *const *excludes, size_t count)
{
	const struct shadow_key key = shadow_key(KEY_PATTERNS, 0, 0, 0);
	uint64_t sum = 1, recorded = 0;

	for (size_t i = 0; i < count; i++)
		sum = place_of(sum, excludes[i]) | 1;
	db_read(DB_BACKING, DB_BYTES(key), &recorded, sizeof(recorded));
	new_patterns = recorded != sum && inode_incarnation() > 1 ? sum : 0;
	return recorded == sum ? 0 : record_patterns(new_patterns ? 0 : sum);
}

static int renote_all(void)
{
	const int noted = changes_renote(ROOT_INO, true), err = noted < 0 ? noted : record_patterns(new_patterns);

	if (!err)
		new_patterns = 0;
	return err ? err : noted;
}

bool excluded_may_uncover(const struct subject *dir)
{
	return dir->ino != ROOT_INO && dir->name && dir->alive && !dir->excluded && subject_was_moved(dir);
}

bool excluded_renote(struct round *round)
{
	bool added = false;

	round_for_each_subject(subject, round)
	{
		int noted = 0;

		if (subject->ino == ROOT_INO)
			noted = new_patterns ? renote_all() : 0;
		else if (round->filter->count && excluded_may_uncover(subject) && !subject->below_moved)
			noted = renote_below(round, subject->ino);
		if (noted < 0)
			round_judge(round, &subject->verdict, FAILED, -EHOSTDOWN);
		/* This round does not know what is below it, which may be the successor of what is to be removed. */
		if (noted) {
			subject->holds_moves = true;
			round_judge(round, &subject->verdict, AGAIN, 0);
			round->barrier_ns = INT64_MIN;
		}
		added |= noted > 0;
	}
	return added;
}
