#include "staging/writeback/demand.h"

#include <stdlib.h>

#include "staging/writeback/round.h"

#define OPEN_LINE "%s%s is being written, and gets there when it is closed"
#define MOST_ATTEMPTS 30
#define MOST_VAIN_RETRIES 3
#define MOST_RETRIES 1000
#define STARVED_NS (3 * OVERDUE_NS)

/* Something that a demand still waits for. */
struct debt {
	struct table_link by_key;
	struct list link;
	unsigned int attempt; /* the latest that found it undone */
};

static void add_failure(struct lines *lines, const char *path, int err)
{
	lines_add(lines, "cannot write back %s%s: %s", job.backing_path, path && path[1] ? path : "", news_cause(err));
}

/* Calls `visit` for each name or inode that the round has left undone. An inode that has no name here has no path. */
static void each_undone(struct round *round,
			void (*visit)(void *arg, const char *path, struct verdict verdict, const uint64_t keys[3]),
			void *arg)
{
	list_for_each(wish, &round->wishes, struct wish, link) {
		const uint64_t keys[3] = { wish->dir->ino, wish->by_name.subkey, wish->target ? wish->target->ino : 0 };
		char *path = wish_verdict(wish).outcome ? wish_path(wish) : NULL;

		if (path)
			visit(arg, path, wish_verdict(wish), keys);
		free(path);
	}
	list_for_each(subject, &round->subjects, struct subject, link)
		if (subject->verdict.outcome && list_empty(&subject->wishes) && !(subject->named && subject->facts.err))
			visit(arg, subject->path, subject->verdict, (const uint64_t[3]){ 0, 0, subject->ino });
}

static void note_error(void *errors, const char *path, struct verdict verdict, const uint64_t keys[3])
{
	(void)keys;
	if (verdict.outcome == FAILED)
		add_failure(errors, path, verdict.err);
}

void round_list_errors(struct round *round, struct lines *errors)
{
	lines_add_all(errors, &round->troubles);
	each_undone(round, note_error, errors);
}

void round_list_delays(struct round *round, struct lines *busy, struct lines *open)
{
	const int64_t now_ns = realtime_ns();

	list_for_each(file, &round->subjects, struct subject, link) {
		const struct wish *wish = list_first(&file->wishes, struct wish, of_target);
		const int64_t age_ns = now_ns - file->note.first_closed_ns;
		char *path;

		if (!wish || (file->verdict.outcome != OPEN && file->verdict.outcome != AGAIN))
			continue;
		path = wish_path(wish);
		if (file_is_reopened(round, file) && age_ns > STARVED_NS)
			lines_add(busy,
				  "cannot write back %s%s: For %lld s it has changed faster than it can be copied",
				  job.backing_path, path, age_ns / NS_PER_S);
		else if (file->verdict.outcome == OPEN)
			lines_add(open, OPEN_LINE, job.backing_path, path);
		free(path);
	}
}

struct hearing {
	struct demand *demand;
	bool owes_all;
	size_t held, again;
	char *example; /* a path that is held, or keeps changing */
};

static bool is_owed(const struct demand *demand, uint64_t key, uint64_t subkey)
{
	const struct debt *debt = table_find(&demand->owed, key, subkey, struct debt, by_key);

	return debt && debt->attempt + 1 >= demand->attempts;
}

static void owe(struct demand *demand, uint64_t key, uint64_t subkey)
{
	struct debt *debt = table_find(&demand->owed, key, subkey, struct debt, by_key);

	if (!debt) {
		debt = xcalloc(1, sizeof(*debt));
		table_insert(&demand->owed, &debt->by_key, key, subkey);
		list_append(&demand->debts, &debt->link);
	}
	debt->attempt = demand->attempts;
}

/* What was done in one attempt is current as of the call, whatever has happened to it since. */
static void hear(void *arg, const char *path, struct verdict verdict, const uint64_t keys[3])
{
	struct hearing *hearing = arg;
	struct demand *demand = hearing->demand;

	if (path ? !scope_concerns(&demand->scope, path) : demand->scope.count)
		return;
	if (!hearing->owes_all && !is_owed(demand, keys[0], keys[1]) && !is_owed(demand, keys[2], 0))
		return;
	if (keys[0])
		owe(demand, keys[0], keys[1]);
	if (keys[2])
		owe(demand, keys[2], 0);
	if (verdict.outcome == FAILED)
		add_failure(&demand->failures, path, verdict.err);
	else if (verdict.outcome == OPEN && demand->final)
		lines_add(&demand->failures, "cannot write back %s%s: It is still open for writing", job.backing_path,
			  path);
	else if (verdict.outcome == OPEN)
		lines_add(&demand->warnings, OPEN_LINE, job.backing_path, path);
	else if (++*(verdict.outcome == HELD ? &hearing->held : &hearing->again) && path && !hearing->example)
		hearing->example = xstrdup(path);
}

static bool is_settled(struct demand *demand, struct round *round, const struct lines *errors, bool owes_all)
{
	struct hearing hearing = { .demand = demand, .owes_all = owes_all || !demand->attempts };
	const char *example;
	bool stuck;

	demand->attempts++;
	demand->idle_attempts = round->widened && !round->in_vain ? 0 : demand->idle_attempts + 1;
	lines_clear(&demand->failures);
	lines_clear(&demand->warnings);
	lines_add_all(&demand->failures, &round->troubles);
	each_undone(round, hear, &hearing);
	example = hearing.example && hearing.example[1] ? hearing.example : "";
	demand->tried_express |= hearing.held || hearing.again;
	stuck = hearing.held && !round->scope.count && errors->count;
	if (stuck && !demand->failures.count)
		lines_add_all(&demand->failures, errors);
	if (stuck)
		lines_add(&demand->failures, "%zu later changes wait for that, such as of %s%s", hearing.held,
			  job.backing_path, example);
	else if ((hearing.held || hearing.again) && demand->idle_attempts >= MOST_ATTEMPTS)
		lines_add(&demand->failures, "cannot write back %s%s: It keeps changing", job.backing_path, example);
	free(hearing.example);
	if (round->widened && demand->attempts < MOST_ATTEMPTS && (hearing.again || !demand->failures.count))
		return false;
	return demand->failures.count || !(hearing.held || hearing.again);
}

/* No later round makes up for the last, so what may pass by itself is tried again: longer, while workers get on. */
static bool deserves_retry(struct demand *demand, const struct round *round)
{
	if (demand->nr_recovered != acts_nr_recovered())
		demand->vain_retries = demand->idle_attempts = 0;
	demand->nr_recovered = acts_nr_recovered();
	return demand->final && round->may_mend && demand->vain_retries++ < MOST_VAIN_RETRIES &&
	       demand->attempts < MOST_RETRIES;
}

bool demand_judge(struct demand *demand, struct round *round, const struct lines *errors, bool owes_all)
{
	const bool settled = is_settled(demand, round, errors, owes_all);

	if (settled && demand->failures.count)
		return !deserves_retry(demand, round);
	if (demand->audit == AUDIT_DUE && !round->troubles.count && !acts_doubt())
		demand->audit = AUDIT_NONE;
	if (!settled || !demand->audit)
		return settled;
	demand->audit = AUDIT_DUE;
	return false;
}

void demand_clear(struct demand *demand)
{
	list_for_each(debt, &demand->debts, struct debt, link)
		free(debt);
	free(demand->owed.buckets);
	scope_clear(&demand->scope);
	lines_clear(&demand->failures);
	lines_clear(&demand->warnings);
}
