/* Sorts a round's wishes: those that are excluded or out of date, removals, and names that an inode is to get. */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/round.h"

/* Marks a directory whose path is being worked out. Nodes describe at different moments, so there may be a loop. */
static char on_the_way[] = "";

/* A directory that is removed, or whose home is lost, goes by its name in the backing directory. */
static struct subject *parent_of(struct round *round, const struct subject *dir, struct name *name)
{
	struct shadow there = { .dir = ROOT_INO, .name.text = "?" };

	if (dir->alive && dir->name) {
		there = shadow_make(dir->facts.attr.parent, dir->name, 0, 0, 0);
	} else {
		struct shadow found;

		there = shadow_of(dir->ino, &found) ? found : there;
	}
	*name = there.name;
	return round_subject(round, there.dir);
}

static void find_path(struct round *round, struct subject *dir)
{
	struct subject **way = NULL, *above = dir;
	size_t depth = 0;
	struct name name;

	for (; !above->path; above = parent_of(round, above, &name)) {
		way = array_grow(way, depth, sizeof(struct subject *));
		way[depth++] = above;
		above->path = on_the_way;
	}
	if (above->path == on_the_way)
		above = round_subject(round, ROOT_INO);
	for (; depth--; above = way[depth]) {
		dir = way[depth];
		parent_of(round, dir, &name);
		dir->path = path_join(above->path, name.text);
		dir->depth = above->depth + 1;
		dir->below_moved = above->below_moved || excluded_may_uncover(above);
		dir->excluded = dir->alive && (above->excluded || !filter_admits(round->filter, dir->path + 1, true));
		dir->in_scope = scope_concerns(&round->scope, dir->path);
	}
	free(way);
}

static bool is_excluded(struct round *round, const char *whole, bool is_dir)
{
	char *path = xstrdup(whole), *end = path + strlen(path);
	bool excluded = false;

	for (; *path && !excluded; is_dir = true) {
		if (is_dir && round->admitted_dir && path_within(round->admitted_dir, path))
			break;
		end = memrchr(path, '/', (size_t)(end - path));
		excluded = !name_is_hidden(end + 1) && !filter_admits(round->filter, path + 1, is_dir);
		*end = '\0';
	}
	free(path);
	if (!excluded) {
		free(round->admitted_dir);
		round->admitted_dir = path_parent(whole);
	}
	return excluded;
}

bool survey_spares(struct round *round, const struct shadow *name)
{
	const size_t top_len = strcmp(job.backing_path, "/") ? strlen(job.backing_path) : 0;
	char *path = round->filter->count ? shadow_path(name->dir, name->name.text) : NULL;
	const bool spared = path && is_excluded(round, path + top_len, S_ISDIR(name->type));

	free(path);
	return spared;
}

static bool is_dead(const struct subject *subject)
{
	return subject->described && !subject->alive && (!subject->facts.err || subject_is_gone(subject));
}

/* At the job's end, what is only on the mount is as good as gone. */
static void give_up_on(struct subject *subject)
{
	subject->described = true;
	subject->alive = false;
	subject->facts = (struct facts){ .err = -ESTALE };
}

/* Whatever the shadow tree still has in a directory that is to go, goes too. */
static void doom(struct round *round, struct subject *dir, int64_t time_ns)
{
	struct edition edition;

	dir->doomed = true;
	for (struct shadow name = { 0 }; shadow_next_in(dir->ino, &name); round_share_loop()) {
		struct wish *wish = round_wish(round, name.dir, name.hash);

		if (name_is_hidden(name.name.text) || (wish && wish->seq) ||
		    (edition_get(name.ino, name.edition, &edition) && edition.flags & EDITION_GAPS))
			continue;
		wish = wish ? wish : survey_add_wish(round, name.dir, name.name.text);
		wish->target = NULL;
		wish->time_ns = time_ns;
		if (round->tidying)
			give_up_on(round_subject(round, name.ino));
	}
}

static bool doom_dead_dirs(struct round *round)
{
	bool any = false;

	round_for_each_subject(subject, round)
	{
		const struct wish *wish;
		struct shadow name;

		if (subject->doomed || !is_dead(subject) || !shadow_of(subject->ino, &name) || !S_ISDIR(name.type))
			continue;
		wish = round_wish(round, name.dir, name.hash);
		if (!name_is_hidden(name.name.text) && (!wish || wish->target == subject))
			continue;
		doom(round, subject, wish ? wish->time_ns : subject_removed_ns(subject));
		any = true;
	}
	return any;
}

static bool can_be_written(const struct subject *subject)
{
	const uint32_t mode = subject->facts.attr.mode;

	return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISFIFO(mode);
}

static void judge_wish(struct round *round, struct wish *wish, const char *path)
{
	struct subject *target = wish->target;
	struct shadow there = { 0 };

	shadow_at(wish->dir->ino, wish->name, &there);
	if (target && (!target->alive || !wish->dir->alive)) {
		const int err = is_dead(target) ? 0 : target->alive ? wish->dir->facts.err : target->facts.err;

		wish->idle = true;
		if (err && err != -ESTALE)
			round_judge(round, &wish->verdict, FAILED, err);
		else if (wish->seq)
			round_judge(round, &wish->verdict, AGAIN, 0);
		/* Its directory's home is lost. Only the file's own note leads back to a name that it has already. */
		if (target->alive && wish->verdict.outcome == FAILED) {
			target->keeps_note = true;
			round->barrier_ns = round->lasting_barrier_ns = INT64_MIN;
		}
		return;
	}
	if (target && (wish->dir->excluded || !can_be_written(target) ||
		       !filter_admits(round->filter, path + 1, S_ISDIR(target->facts.attr.mode)))) {
		target->named = true;
		wish->idle = there.ino == target->ino;
		wish->target = wish->idle ? target : NULL;
	}
	/* In a directory that is to move, it goes by the path that it will have too. */
	if (!wish->target)
		wish->idle =
			!there.ino || (survey_spares(round, &there) && is_excluded(round, path, S_ISDIR(there.type)));
	if (!wish->target || wish->idle)
		return;
	list_append(&wish->target->wishes, &wish->of_target);
	wish->target->in_scope |= wish->in_scope;
}

static bool has_vanished(const struct subject *subject)
{
	return is_dead(subject) && subject->note.first_closed_ns;
}

static int by_latest_removal(const void *a, const void *b)
{
	const int64_t left = subject_removed_ns(subject_at(a)), right = subject_removed_ns(subject_at(b));

	return (left < right) - (left > right);
}

static void judge_subject(struct round *round, struct subject *subject)
{
	const bool unknown = subject->facts.err && !subject_is_gone(subject);

	subject->turn_ns = subject->note.last_ns;
	if (unknown && (subject->note.seq || subject->named)) {
		round_judge(round, &subject->verdict, FAILED, subject->facts.err);
		round_lower_barrier(round, subject);
	}
	/* What was closed between its close and its removal may be missing from the notes. */
	if (has_vanished(subject) && (subject->young || subject->named) && !round->pinned) {
		subject->keeps_note = round->again = true;
		round_lower_barrier(round, subject);
	}
	/* Its entry is at a node that was asked too early, or is lost. */
	if (subject->alive && !subject->named && list_empty(&subject->wishes) && !subject->path &&
	    (subject->young || round->troubles.count)) {
		subject->keeps_note = true;
		round->again |= subject->young;
	}
}

void survey_judge(struct round *round)
{
	struct subject *root = round_subject(round, ROOT_INO);
	struct shadow name;

	for (struct shadow hidden = { 0 }; round->tidying && shadow_next_hidden(&hidden);)
		give_up_on(round_subject(round, hidden.ino));
	while (doom_dead_dirs(round))
		survey_describe_new(round);
	root->path = xstrdup("/");
	root->in_scope = true;
	round_for_each_subject(subject, round) if (subject->name || (shadow_of(subject->ino, &name) &&
								     S_ISDIR(name.type))) find_path(round, subject);
	round_for_each_wish(wish, round)
	{
		char *path;

		find_path(round, wish->dir);
		path = wish_path(wish);
		wish->in_scope = scope_concerns(&round->scope, path);
		judge_wish(round, wish, path);
		free(path);
	}
	round->vanished = round_pick(round, has_vanished, by_latest_removal, &round->nr_vanished);
	round_for_each_subject(subject, round) judge_subject(round, subject);
}
