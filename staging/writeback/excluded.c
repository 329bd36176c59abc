/*
 * Changes to excluded names are forgotten. A name can cease to be excluded, below a directory that is renamed or by
 * other patterns at a resume, and is then noted again. What is renamed to an excluded name is hidden in the backing
 * directory, and goes at the job's end, unless it was there before the job.
 */
#include <sodium.h>
#include <stdlib.h>

#include "staging/writeback/round.h"

/* The sum of the --exclude patterns, if they are not those of the job so far and names are still to be noted again. */
static uint64_t new_patterns;

struct renoting {
	struct round *round;
	int result; /* how many, or -errno */
};

/* Has a name noted that may have stayed there only because it was excluded. */
static enum walk_step renote_if_spared(void *arg, const struct shadow *name)
{
	struct renoting *renoting = arg;
	const struct wish *wish = round_wish(renoting->round, name->dir, name->hash);
	int err;

	if (name_is_hidden(name->name.text))
		return WALK_PAST;
	if ((wish && wish->seq) || !survey_spares(renoting->round, name))
		return WALK_INTO;
	err = changes_renote_name(name->dir, name->name.text);
	renoting->result = err ? err : renoting->result + 1;
	return err ? WALK_STOP : WALK_INTO;
}

static int renote_below(struct round *round, uint64_t dir)
{
	struct renoting renoting = { round, changes_renote(dir, true) };

	if (renoting.result >= 0)
		round_walk(dir, renote_if_spared, &renoting);
	return renoting.result;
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
	if (unless_absent(db_read(DB_BACKING, DB_BYTES(key), &recorded, sizeof(recorded))))
		return -EIO;
	new_patterns = recorded != sum && job.incarnation > 1 ? sum : 0;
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

static enum walk_step stop_if_found(void *unused, const struct shadow *name)
{
	struct edition edition;

	(void)unused;
	return edition_get(name->ino, name->edition, &edition) && edition_was_found(&edition) ? WALK_STOP : WALK_INTO;
}

/* Whether it is the last name of something that was there before the job, or holds such a thing. */
static bool holds_found(const struct shadow *name)
{
	struct edition latest = { 0 };
	struct shadow best;

	if (S_ISDIR(name->type))
		return stop_if_found(NULL, name) == WALK_STOP || round_walk(name->ino, stop_if_found, NULL);
	for (struct edition at = { 0 }; edition_next(name->ino, &at);)
		if (!(at.flags & (EDITION_DRAFT | EDITION_FRESH)) && shadow_of_edition(at.ino, at.number, &best))
			latest = at;
	return latest.ino && latest.number == name->edition && edition_was_found(&latest) &&
	       name_is_hidden(best.name.text);
}

static bool is_taken(uint64_t dir, const char *name)
{
	struct look look = { .path = shadow_path(dir, name) };
	struct shadow there;

	acts_look(&look, look.path != NULL, 0);
	free((char *)look.path);
	return look.err || look.stamp.mode || shadow_at(dir, name, &there);
}

/* It stays in the directory where it is, since the one that it has on the mount may be excluded too. */
static void reveal(struct round *round, const struct shadow *hidden, const char *name)
{
	struct errand errand = { .act = { .kind = DEED_MOVE, .from = *hidden } };
	char *path;
	int err;

	errand.act.to = shadow_make(hidden->dir,
				    is_taken(hidden->dir, name) ? conflict_name(name, randombytes_random()).text : name,
				    hidden->ino, hidden->edition, hidden->type);
	dirs_enter(round, hidden->dir);
	err = acts_do(&errand);
	path = shadow_path(hidden->dir, errand.act.to.name.text);
	if (err && err != -E_CHANGED) {
		round_trouble(round, "cannot give back the name", path, err);
	} else if (!err && !db_begin(DB_FREES)) {
		news_conflict("%s was there before the job, and is kept although it was given an excluded name", path);
		db_commit();
	}
	free(path);
}

void excluded_keep_found(struct round *round)
{
	for (struct shadow hidden = { 0 }; shadow_next_hidden(&hidden); round_share_loop()) {
		struct facts facts;
		char *name;

		if (!holds_found(&hidden))
			continue;
		changes_describe(&hidden.ino, 1, &facts, &name);
		if (facts.err && facts.err != -ESTALE)
			round_trouble(round, "cannot finish changing", job.backing_path, facts.err);
		else if (facts.attr.nlink)
			reveal(round, &hidden, name);
		free(name);
	}
}
