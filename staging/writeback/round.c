#include "staging/writeback/round.h"

#include <stdlib.h>
#include <string.h>

#include "staging/writeback/outside.h"

#define NODE_WIDTH 64
#define STEPS_PER_YIELD 1024

struct pace pace;

void round_share_loop(void)
{
	static unsigned int steps;

	if (++steps % STEPS_PER_YIELD == 0)
		fiber_yield();
}

void round_sort(void *items, size_t count, size_t size, int (*order)(const void *a, const void *b))
{
	if (count < 2)
		return;
	blocking_begin(BLOCKING_BRIEF);
	qsort(items, count, size, order);
	blocking_end();
}

struct subject *round_subject(struct round *round, uint64_t ino)
{
	struct subject *subject = table_find(&round->subjects_by_ino, ino, 0, struct subject, by_ino);

	if (!subject) {
		subject = xcalloc(1, sizeof(*subject));
		subject->ino = ino;
		table_insert(&round->subjects_by_ino, &subject->by_ino, ino, 0);
		list_append(&round->subjects, &subject->link);
	}
	return subject;
}

struct wish *round_wish(const struct round *round, uint64_t dir, uint64_t hash)
{
	return table_find(&round->wishes_by_name, dir, hash, struct wish, by_name);
}

struct subject **round_pick(struct round *round, bool (*chosen)(const struct subject *subject),
			    int (*order)(const void *a, const void *b), size_t *count)
{
	struct subject **picked = xcalloc(round->subjects_by_ino.count + 1, sizeof(struct subject *));

	*count = 0;
	round_for_each_subject(subject, round) if (chosen(subject)) picked[(*count)++] = subject;
	if (order)
		round_sort(picked, *count, sizeof(struct subject *), order);
	return picked;
}

/* As while a server of the backing directory fails over. */
static bool may_pass(int err)
{
	return err == -EIO || err == -ETIMEDOUT || err == -ENOTCONN || err == -ESHUTDOWN || err == -E_WORKER ||
	       err == -E_UNMOUNTED;
}

void round_judge(struct round *round, struct verdict *verdict, enum outcome outcome, int err)
{
	if (outcome > verdict->outcome)
		*verdict = (struct verdict){ outcome, err };
	round->failed |= outcome == FAILED;
	round->may_mend |= outcome == FAILED && may_pass(err);
	round->again |= outcome == AGAIN;
	round->has_open |= outcome == OPEN;
}

void round_trouble(struct round *round, const char *what, const char *path, int err)
{
	lines_add(&round->troubles, "%s %s: %s", what, path, news_cause(err));
	round->failed = true;
	round->may_mend |= may_pass(err);
}

bool round_walk(uint64_t top, enum walk_step (*visit)(void *arg, const struct shadow *name), void *arg)
{
	uint64_t *todo = array_grow(NULL, 0, sizeof(*todo));
	enum walk_step step = WALK_INTO;
	size_t nr_todo = 1;

	for (todo[0] = top; nr_todo && step != WALK_STOP;) {
		const uint64_t dir = todo[--nr_todo];

		for (struct shadow name = { 0 }; step != WALK_STOP && shadow_next_in(dir, &name); round_share_loop()) {
			step = visit(arg, &name);
			if (step != WALK_INTO || !S_ISDIR(name.type))
				continue;
			todo = array_grow(todo, nr_todo, sizeof(*todo));
			todo[nr_todo++] = name.ino;
		}
	}
	free(todo);
	return step == WALK_STOP;
}

struct verdict wish_verdict(const struct wish *wish)
{
	return wish->target && !wish->idle ? wish->target->verdict : wish->verdict;
}

char *wish_path(const struct wish *wish)
{
	return path_join(wish->dir->path, wish->name);
}

/* A file that was removed unwritten can be made up for only by what was closed before that removal. */
static void follow_chain(struct round *round)
{
	for (; round->nr_chained < round->nr_vanished; round->nr_chained++) {
		const struct subject *vanished = round->vanished[round->nr_chained];

		if (subject_removed_ns(vanished) + round->slack_ns < round->barrier_ns)
			break;
		round->barrier_ns = MIN(round->barrier_ns, vanished->note.first_closed_ns);
	}
}

static int by_time(const void *a, const void *b)
{
	return (*(const int64_t *)a > *(const int64_t *)b) - (*(const int64_t *)a < *(const int64_t *)b);
}

/* When what is still to be destroyed was given up, the earliest first. The caller frees them. */
static int64_t *waiting_times(struct round *round, size_t *count)
{
	int64_t *times = xcalloc(round->wishes_by_name.count + round->subjects_by_ino.count + 1, sizeof(*times));
	struct shadow there;

	*count = 0;
	round_for_each_wish(wish, round)
	{
		if (wish_verdict(wish).outcome > OPEN && shadow_at(wish->dir->ino, wish->name, &there))
			times[(*count)++] = wish->target && !wish->idle ? wish->target->turn_ns : wish->time_ns;
	}
	round_for_each_subject(subject, round)
	{
		if (!subject->alive && subject->verdict.outcome)
			times[(*count)++] = subject_removed_ns(subject);
	}
	round_sort(times, *count, sizeof(*times), by_time);
	return times;
}

/* A later round may have another barrier, and needs each link that leads on from a removal that waits. */
static void keep_chains(struct round *round)
{
	size_t count, next = 0;
	int64_t *times = waiting_times(round, &count), reach_ns = INT64_MIN;

	for (size_t i = round->nr_vanished; i--;) {
		struct subject *vanished = round->vanished[i];

		for (; next < count && times[next] <= subject_removed_ns(vanished); next++)
			reach_ns = MAX(reach_ns, times[next]);
		/* A lost node may have removals that nobody knows of. */
		if (round->barrier_ns == INT64_MIN || reach_ns + round->slack_ns >= vanished->note.first_closed_ns) {
			vanished->keeps_note = true;
			reach_ns = subject_removed_ns(vanished);
		}
	}
	free(times);
}

void round_lower_barrier(struct round *round, const struct subject *subject)
{
	const int64_t closed_ns = subject->note.first_closed_ns;
	const int64_t time_ns = closed_ns ? MIN(closed_ns, subject->turn_ns) : subject->turn_ns;

	round->barrier_ns = MIN(round->barrier_ns, time_ns);
	if (subject->verdict.outcome == OPEN || subject->verdict.outcome == FAILED)
		round->lasting_barrier_ns = MIN(round->lasting_barrier_ns, time_ns);
	follow_chain(round);
}

bool round_may_destroy(struct round *round, int64_t time_ns)
{
	if (time_ns + round->slack_ns < round->barrier_ns)
		return true;
	round->outrun |= time_ns + round->slack_ns < round->lasting_barrier_ns;
	return false;
}

bool round_yields(struct round *round)
{
	const bool asked = pace.express_asks || (round->scope.count && pace.wants_room);

	round->interrupted |= pace.stopped || (asked && monotonic_ns() >= round->patient_until_ns);
	return round->interrupted;
}

bool round_wait(struct round *round, int64_t deadline_ns)
{
	if (round_yields(round))
		return false;
	if (round->patient_until_ns > monotonic_ns())
		deadline_ns = MIN(deadline_ns, round->patient_until_ns);
	waitq_wait(&pace.changed, deadline_ns);
	return true;
}

void pace_note_freeing(void)
{
	pace.freeings++;
	pace.wants_room = false;
	waitq_wake_all(&pace.changed);
}

struct pile {
	struct receipt *receipts;
	size_t count;
};

static void pile_add(struct pile *piles, uint64_t id, uint64_t hash, uint64_t seq)
{
	struct pile *pile = &piles[ino_node(id)];

	pile->receipts = array_grow(pile->receipts, pile->count, sizeof(*pile->receipts));
	pile->receipts[pile->count++] = (struct receipt){ id, hash, seq };
}

/* A note that stays is harmless: the next round finds nothing to do for it. */
static int deliver(void *piles, size_t node)
{
	struct pile *pile = (struct pile *)piles + node;

	if (!shadow_check())
		changes_forget((uint32_t)node, pile->receipts, pile->count);
	free(pile->receipts);
	return 0;
}

static bool has_no_use(const struct subject *subject)
{
	return S_ISREG(subject->facts.attr.mode) && subject->alive && subject->named && list_empty(&subject->wishes);
}

/* With `early`, only of the files that are excluded, so that they do not count as still to drain meanwhile. */
static void forget(struct round *round, bool early)
{
	struct pile *piles = xcalloc(job.nr_nodes, sizeof(*piles));

	round_for_each_wish(wish, round) if (!early && wish->seq && wish_verdict(wish).outcome == DONE)
		pile_add(piles, wish->dir->ino, wish->by_name.subkey, wish->seq);
	round_for_each_subject(subject, round) if (subject->note.seq && subject->verdict.outcome == DONE &&
						   !subject->keeps_note && (!early || has_no_use(subject)))
		pile_add(piles, subject->ino, 0, subject->note.seq);
	fiber_each(job.nr_nodes, NODE_WIDTH, deliver, piles);
	free(piles);
}

/* What was written with gaps is the user's from now on. */
static void bury(const struct subject *subject)
{
	struct edition edition = { 0 };

	if (!edition_next(subject->ino, &edition) || shadow_begin())
		return;
	for (struct shadow name = { 0 }; shadow_next_of(subject->ino, &name);)
		if (!name_is_hidden(name.name.text) && edition_get(name.ino, name.edition, &edition) &&
		    edition.flags & EDITION_GAPS)
			shadow_drop(&name);
	editions_prune(subject->ino, true);
	db_commit();
	fiber_yield();
}

static int unpin(void *arg, size_t node)
{
	(void)arg;
	changes_unpin((uint32_t)node);
	return 0;
}

/* A name whose file is replaced, or is renamed, again and again can only be caught by a pinned round. */
static void note_overdue(struct round *round)
{
	const int64_t since_ns = realtime_ns() - OVERDUE_NS;

	round_for_each_wish(wish, round)
	{
		if (!wish->target || wish_verdict(wish).outcome != AGAIN)
			continue;
		round->outrun |= wish->seq && wish->first_ns < since_ns;
		round->outrun |= wish->target->note.moved && wish->target->note.first_ns < since_ns;
	}
}

static void take_steps(struct round *round)
{
	survey_take(round);
	forget(round, true);
	dirs_restrict(round);
	dirs_make(round);
	turns_run(round);
	dirs_repair(round);
	removals_run(round);
	writes_for_open_files(round);
	dirs_set_attrs(round);
	round_for_each_subject(subject, round) if (subject_is_gone(subject)) bury(subject);
	keep_chains(round);
	note_overdue(round);
	forget(round, false);
	if (round->pinned)
		fiber_each(job.nr_nodes, NODE_WIDTH, unpin, NULL);
}

void round_run(struct round *round)
{
	int err;

	shadow_trust();
	err = acts_recover();

	if (err)
		round_trouble(round, "cannot finish changing", job.backing_path, err);
	if (!err && round->tidying)
		excluded_keep_found(round);
	if (!err && round->discards)
		removals_drop_drafts(round);
	else if (!round->failed)
		take_steps(round);
	if (!round->interrupted && !acts_doubt())
		audit_run(round);
	if (round->tidying && (round->discards || !round->failed))
		modes_take_back(round);
	if (shadow_check())
		round_trouble(round, "cannot read node 0's records of", job.backing_path, -EIO);
	if (round->failed && outside_top_is_gone()) {
		lines_add(&round->troubles, "%s is missing, or its file system is not mounted", job.backing_path);
		round->may_mend = true;
	}
}

void round_free(struct round *round)
{
	list_for_each(wish, &round->wishes, struct wish, link)
		free(wish);
	list_for_each(subject, &round->subjects, struct subject, link) {
		free(subject->name);
		free(subject->path);
		free(subject);
	}
	free(round->subjects_by_ino.buckets);
	free(round->wishes_by_name.buckets);
	free(round->vanished);
	lines_clear(&round->troubles);
	round->subjects_by_ino = round->wishes_by_name = (struct table){ 0 };
	round->subjects = round->wishes = (struct list){ 0 };
	round->vanished = NULL;
	round->last_described = NULL;
	free(round->admitted_dir);
	round->admitted_dir = NULL;
}
