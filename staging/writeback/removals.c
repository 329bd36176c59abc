/*
 * All that destroys. A file that still exists on the mount may have chunks in its latest edition alone, so the last
 * name of that is never removed, but hidden until the inode is gone.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/writeback/round.h"

/* A directory that is to go. */
struct leaver {
	uint64_t ino;
	size_t path_len;
	struct verdict *verdict;
};

static uint32_t flags_of(const struct shadow *name)
{
	struct edition edition;

	return edition_get(name->ino, name->edition, &edition) ? edition.flags : 0;
}

static bool is_needed(struct round *round, const struct shadow *name)
{
	const struct subject *subject = round_subject(round, name->ino);
	struct edition latest;
	struct shadow other;

	if (S_ISDIR(name->type) || subject_is_gone(subject) || !edition_latest(name->ino, &latest))
		return false;
	/* A link can be made anew, but one from before the job must outlast an excluded name. */
	if (!S_ISREG(name->type) && !(subject->alive && edition_was_found(&latest)))
		return false;
	return latest.number == name->edition && !(latest.flags & EDITION_LOST) &&
	       shadow_of_edition(name->ino, name->edition, &other) == 1;
}

static struct errand removing(struct round *round, const struct shadow *name)
{
	struct errand errand = { .act = { .kind = DEED_REMOVE, .to = *name }, .arg = round };

	if (S_ISDIR(name->type) ? name_is_hidden(name->name.text) : flags_of(name) & (EDITION_DRAFT | EDITION_FRESH))
		errand.act.flags = DEED_OURS;
	dirs_enter(round, name->dir);
	return errand;
}

static struct errand hiding(struct round *round, const struct shadow *name, uint64_t dir)
{
	struct errand errand = { .act = { .kind = DEED_MOVE, .from = *name }, .arg = round };

	errand.act.to =
		shadow_make(dir, draft_name(name->ino, name->edition).text, name->ino, name->edition, name->type);
	errand.act.flags = flags_of(name) & (EDITION_DRAFT | EDITION_FRESH) ? DEED_OURS : 0;
	dirs_enter(round, name->dir);
	dirs_enter(round, dir);
	return errand;
}

static struct verdict verdict_of(int err)
{
	return (struct verdict){ err ? FAILED : DONE, err };
}

/* One that someone else has changed is set aside instead. */
static struct verdict hide(struct round *round, const struct shadow *name, uint64_t dir)
{
	struct errand errand;
	struct shadow twin;
	int err = -E_CHANGED;

	if (S_ISDIR(name->type) ? !writes_await_below(round, name->ino)
				: flags_of(name) & EDITION_DRAFT && !writes_await_file(round, name->ino))
		return (struct verdict){ HELD, 0 };
	errand = hiding(round, name, dir);
	if (S_ISDIR(name->type) && dir != name->dir)
		dirs_enter(round, name->ino);
	if (!shadow_at(dir, errand.act.to.name.text, &twin))
		err = acts_do(&errand);
	if (err != -E_CHANGED || S_ISDIR(name->type))
		return verdict_of(err);
	errand = removing(round, name);
	return verdict_of(acts_do(&errand));
}

struct verdict removals_displace(struct round *round, const struct wish *wish, const struct subject *incoming)
{
	struct shadow there;
	struct errand errand;
	struct verdict verdict;
	int err;

	if (!shadow_at(wish->dir->ino, wish->name, &there))
		return verdict_of(0);
	if (S_ISDIR(there.type) || incoming->name) {
		if (list_empty(&round_subject(round, there.ino)->wishes) &&
		    !round_may_destroy(round, incoming->turn_ns))
			return (struct verdict){ HELD, 0 };
		verdict = hide(round, &there, there.dir);
		/* Someone else has removed it. */
		if (verdict.err == -E_CHANGED)
			verdict = verdict_of(shadow_rename(&there, draft_name(there.ino, 0).text));
		return verdict;
	}
	if (!is_needed(round, &there))
		return verdict_of(0);
	/* A second name, so that this one is never missing. */
	errand = hiding(round, &there, there.dir);
	errand.act.kind = DEED_LINK;
	err = acts_do(&errand);
	return err == -E_CANNOT_KEEP ? hide(round, &there, there.dir) : verdict_of(err == -E_CHANGED ? 0 : err);
}

static bool may_remove(struct round *round, struct wish *wish, const struct subject *victim)
{
	const bool has_not_moved = !list_empty(&victim->wishes) && victim->verdict.outcome > OPEN;
	/* Its new name will be in the next round's notes. */
	const bool is_to_move = victim->name && victim->alive && !victim->excluded;
	enum outcome outcome = wish->young || is_to_move ? AGAIN : DONE;

	if (!wish->young &&
	    (!wish->in_scope || pace.stopped || !round_may_destroy(round, wish->time_ns) || has_not_moved))
		outcome = HELD;
	round_judge(round, &wish->verdict, outcome, 0);
	return !outcome;
}

static void on_removed(const struct errand *errand, int err)
{
	struct round *round = errand->arg;
	const struct shadow *name = &errand->act.to;
	struct wish *wish = round_wish(round, name->dir, name->hash);

	if (err)
		round_judge(round, wish ? &wish->verdict : &round_subject(round, name->ino)->verdict, FAILED, err);
	else if (flags_of(name) & EDITION_DRAFT)
		content_forget(name->ino);
}

static void queue_removal(struct round *round, const struct shadow *name)
{
	struct errand errand = removing(round, name);

	errand.done = on_removed;
	acts_queue(&errand);
}

static void remove_file(struct round *round, struct wish *wish)
{
	struct verdict verdict;
	struct shadow there;

	acts_clear_way(0, wish->dir->ino, wish->name);
	if (!shadow_at(wish->dir->ino, wish->name, &there) || S_ISDIR(there.type) ||
	    !may_remove(round, wish, round_subject(round, there.ino)))
		return;
	if (!is_needed(round, &there)) {
		queue_removal(round, &there);
		return;
	}
	verdict = hide(round, &there, there.dir);
	round_judge(round, &wish->verdict, verdict.outcome, verdict.err);
}

/* What is hidden may be the last good version of something whose successor has not landed. */
static bool may_collect(struct round *round, struct subject *subject)
{
	const bool may = !round->scope.count || subject->in_scope || !subject->path;

	if (may && !pace.stopped && round_may_destroy(round, subject_removed_ns(subject)))
		return true;
	round_judge(round, &subject->verdict, HELD, 0);
	return false;
}

/* While no write is under way, nothing can be evicted to the draft after the file's home has answered. */
static bool give_up_draft(const struct subject *file, const struct shadow *name)
{
	struct subject now = { .ino = file->ino }, *asked = &now;

	if (file->verdict.outcome || file->facts.attr.writers)
		return false;
	survey_describe(&asked, 1);
	free(now.name);
	return now.facts.flags & INODE_BACKED && !edition_add_flags(name->ino, name->edition, EDITION_SPARE);
}

static bool is_garbage(struct round *round, const struct shadow *name)
{
	struct subject *subject = round_subject(round, name->ino);
	const uint32_t flags = flags_of(name);
	struct edition edition;

	if (writes_include(name->ino)) {
		subject->keeps_note = true;
		round->again |= subject_is_gone(subject);
		return false;
	}
	if (subject_is_gone(subject) ||
	    (subject->described && !subject->facts.err && !S_ISREG(name->type) && !subject->alive))
		return flags & (EDITION_DRAFT | EDITION_FRESH) || may_collect(round, subject);
	if (flags & EDITION_GAPS)
		return edition_get(name->ino, name->edition + 1, &edition) && !(edition.flags & EDITION_DRAFT) &&
		       !(edition.flags & EDITION_GAPS);
	if (flags & EDITION_DRAFT)
		return flags & EDITION_SPARE || give_up_draft(subject, name);
	return !is_needed(round, name) && subject->verdict.outcome <= OPEN;
}

static void collect_garbage(struct round *round)
{
	for (struct shadow name = { 0 }; shadow_next_hidden(&name); round_share_loop()) {
		acts_clear_way(name.ino, 0, NULL);
		if (!S_ISDIR(name.type) && is_garbage(round, &name))
			queue_removal(round, &name);
	}
}

static struct verdict forget_name(const struct shadow *name)
{
	int err = shadow_begin();

	if (!err) {
		shadow_drop(name);
		editions_prune(name->ino, true);
		err = db_commit();
	}
	return verdict_of(err);
}

static struct verdict remove_dir(struct round *round, const struct shadow *dir)
{
	struct verdict verdict = { DONE, 0 };
	struct errand errand;

	for (struct shadow name = { 0 }; shadow_next_in(dir->ino, &name); round_share_loop()) {
		const struct wish *wish = round_wish(round, name.dir, name.hash);

		if (name_is_hidden(name.name.text) || flags_of(&name) & EDITION_GAPS)
			continue;
		if (!wish || (wish->target && wish->idle))
			return (struct verdict){ AGAIN, 0 };
		if (!wish->idle)
			return (struct verdict){ wish_verdict(wish).outcome > OPEN ? HELD : AGAIN, 0 };
	}
	/* What is left is excluded and stays, or is hidden and moves up. */
	for (struct shadow name = { 0 }; !verdict.outcome && shadow_next_in(dir->ino, &name); round_share_loop())
		verdict = name_is_hidden(name.name.text) ? hide(round, &name, dir->dir) : forget_name(&name);
	if (verdict.outcome)
		return verdict;
	errand = removing(round, dir);
	return verdict_of(acts_do(&errand));
}

static int by_longest_path(const void *a, const void *b)
{
	const struct leaver *left = a, *right = b;

	return (left->path_len < right->path_len) - (left->path_len > right->path_len);
}

static void add_leaver(struct leaver *leavers, size_t *count, uint64_t ino, struct verdict *verdict)
{
	char *path = shadow_path(ino, ".");

	leavers[(*count)++] = (struct leaver){ ino, path ? strlen(path) : 0, verdict };
	free(path);
}

static void remove_dirs(struct round *round)
{
	struct leaver *leavers = xcalloc(round->subjects_by_ino.count + 1, sizeof(*leavers));
	struct shadow name;
	size_t count = 0;

	round_for_each_subject(dir, round)
	{
		struct wish *wish;

		if (!dir->path || !shadow_of(dir->ino, &name) || !S_ISDIR(name.type) || name.ino != dir->ino)
			continue;
		wish = round_wish(round, name.dir, name.hash);
		if (wish && !wish->target && !wish->idle && may_remove(round, wish, dir))
			add_leaver(leavers, &count, dir->ino, &wish->verdict);
		else if (name_is_hidden(name.name.text) && !dir->alive && (!dir->facts.err || subject_is_gone(dir)) &&
			 may_collect(round, dir))
			add_leaver(leavers, &count, dir->ino, &dir->verdict);
	}
	round_sort(leavers, count, sizeof(*leavers), by_longest_path);
	for (size_t i = 0; i < count; i++, round_share_loop()) {
		const struct subject *dir = round_subject(round, leavers[i].ino);
		struct verdict verdict;

		if (!shadow_of(dir->ino, &name))
			continue;
		verdict = dir->alive ? hide(round, &name, name.dir) : remove_dir(round, &name);
		if (verdict.err == -E_CHANGED)
			verdict = verdict_of(shadow_rename(&name, draft_name(name.ino, 0).text));
		round_judge(round, leavers[i].verdict, verdict.outcome, verdict.err);
	}
	free(leavers);
}

void removals_run(struct round *round)
{
	struct shadow there;

	round_for_each_wish(wish, round) if (!wish->target && !wish->idle) remove_file(round, wish);
	acts_finish();
	collect_garbage(round);
	acts_finish();
	remove_dirs(round);
	round_for_each_wish(wish, round) if (!wish->target && !wish->idle && !wish->verdict.outcome &&
					     shadow_at(wish->dir->ino, wish->name, &there))
		round_judge(round, &wish->verdict, AGAIN, 0);
}

void removals_drop_drafts(struct round *round)
{
	for (struct shadow name = { 0 }; shadow_next_hidden(&name);)
		if (flags_of(&name) & (EDITION_DRAFT | EDITION_FRESH))
			queue_removal(round, &name);
	acts_finish();
}
