#include "staging/writeback/keeper.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "staging/writeback/round.h"

#define DELAY_NS NS_PER_S
#define AGAIN_NS (200 * NS_PER_MS)
#define RETRY_NS (10 * NS_PER_MS)
#define MOST_BACKOFF_NS (16 * NS_PER_S)
/* Writes to an open file reach no daemon, so its draft is renewed by the clock; less often while nothing comes of it.
 */
#define DRAFTS_NS (3 * NS_PER_S)
#define MOST_DRAFTS_NS (96 * NS_PER_S)
#define OUTRUN_ROUNDS 2
#define CHANGING_ATTEMPTS 5
#define HURRY_ATTEMPTS 5
/* In timeouts: a silent backing directory shows in `status`, and then fails those who wait for it. */
#define SLOW_TIMEOUTS 3
#define HUNG_TIMEOUTS 12

static struct {
	const struct filter *filter;
	struct list demands;
	struct waitq judged;
	int64_t due_ns, not_before_ns, backoff_ns, drafts_due_ns, drafts_pause_ns;
	uint64_t drafts_bytes; /* written, when they were last due */
	unsigned int outrun_rounds, hurry_attempts;
	uint64_t vain_hurries;
	int64_t mending_since_ns; /* when rounds began to fail for causes that may pass; or 0 */
	bool running, was_express, had_open, widened, drained;
	struct lines errors, busy_files, open_files;
} keeper = { .due_ns = NO_DEADLINE, .drafts_pause_ns = DRAFTS_NS };

static void plan_round(int64_t time_ns)
{
	keeper.due_ns = MIN(keeper.due_ns, MAX(time_ns, keeper.not_before_ns));
	waitq_wake_all(&pace.changed);
}

void keeper_nudge(void)
{
	plan_round(monotonic_ns() + DELAY_NS);
}

static bool wants_express(const struct demand *demand)
{
	return demand->scope.count && !demand->tried_express;
}

static void set_pace(void)
{
	pace.urgent = pace.express_asks = false;
	list_for_each(demand, &keeper.demands, struct demand, link) {
		pace.urgent |= !wants_express(demand);
		pace.express_asks |= wants_express(demand) && !demand->joined;
	}
	waitq_wake_all(&pace.changed);
}

static void end_demand(struct demand *demand)
{
	keeper.drained = demand->final && !demand->failures.count;
	demand->ended = true;
	list_remove(&demand->link);
	waitq_wake_all(&keeper.judged);
}

static void keep_errors(struct round *round)
{
	struct lines errors = { 0 };

	round_list_errors(round, &errors);
	for (size_t i = 0; i < json_array_size(errors.kept) && !json_equal(errors.kept, keeper.errors.kept); i++) {
		char *line = json_bytes_dup(json_array_get(errors.kept, i));

		log_error("%s", line);
		free(line);
	}
	lines_clear(&keeper.errors);
	keeper.errors = errors;
	lines_clear(&keeper.busy_files);
	lines_clear(&keeper.open_files);
	round_list_delays(round, &keeper.busy_files, &keeper.open_files);
	/* Nobody waits for a node that is lost. */
	if (!round->may_mend || round->barrier_ns == INT64_MIN)
		keeper.mending_since_ns = 0;
	else if (!keeper.mending_since_ns)
		keeper.mending_since_ns = awake_ns();
}

static void take_demands(struct round *round)
{
	const bool others_wait = pace.urgent || pace.wants_room || monotonic_ns() >= keeper.due_ns;
	const bool express = pace.express_asks && !(keeper.was_express && others_wait);

	list_for_each(demand, &keeper.demands, struct demand, link) {
		demand->joined = express == wants_express(demand);
		if (!demand->joined)
			continue;
		round->flushing = true;
		round->pinned |= demand->attempts > (demand->scope.count ? 1 : 0) && !demand->final;
		round->impatient |= demand->attempts >= CHANGING_ATTEMPTS;
		round->tidying |= demand->tidy;
		round->discards |= demand->tidy && !keeper.drained;
		round->audits |= demand->audit == AUDIT_DUE && demand->final;
		if (demand->audit == AUDIT_DUE)
			scope_add(&round->claimed, demand->scope.paths, demand->scope.count);
		if (express)
			scope_add(&round->scope, demand->scope.paths, demand->scope.count);
	}
	/* Neither kind of round may keep the other from getting anywhere. */
	if (express || keeper.was_express)
		round->patient_until_ns = monotonic_ns() + DELAY_NS;
	keeper.was_express = express;
	set_pace();
}

static void plan_next(const struct round *round)
{
	const int64_t now = monotonic_ns();

	if (round->scope.count || round->interrupted) {
		plan_round(now + (round->scope.count ? DELAY_NS : 0));
		return;
	}
	keeper.outrun_rounds = round->outrun && !round->pinned ? keeper.outrun_rounds + 1 : 0;
	keeper.backoff_ns = keeper.errors.count ? MIN(MAX(2 * keeper.backoff_ns, DELAY_NS), MOST_BACKOFF_NS) : 0;
	keeper.not_before_ns = now + keeper.backoff_ns;
	keeper.due_ns = MAX(keeper.due_ns, keeper.not_before_ns);
	if (round->drafts_due) {
		const bool idle = round->has_open && keeper.drafts_bytes == pace.written_bytes && keeper.had_open;

		keeper.drafts_pause_ns = idle ? MIN(2 * keeper.drafts_pause_ns, MOST_DRAFTS_NS) : DRAFTS_NS;
		keeper.drafts_due_ns = now + keeper.drafts_pause_ns;
		keeper.drafts_bytes = pace.written_bytes;
		keeper.had_open = round->has_open;
	}
	if (round->again || round->outrun || keeper.errors.count)
		plan_round(now + AGAIN_NS);
	if (round->has_open)
		plan_round(keeper.drafts_due_ns);
}

static void end_hurry(const struct round *round, uint64_t freeings)
{
	if (round->scope.count || round->interrupted || freeings != pace.freeings)
		keeper.hurry_attempts = 0;
	else if (keeper.mending_since_ns && awake_ns() < keeper.mending_since_ns + HUNG_TIMEOUTS * job.timeout_ns)
		waitq_wait(&pace.changed, awake_ns() + MIN(DELAY_NS, job.timeout_ns));
	else if (!round->again || ++keeper.hurry_attempts >= HURRY_ATTEMPTS) {
		keeper.hurry_attempts = 0;
		keeper.vain_hurries++;
		pace.wants_room = pace.wants_sweep = false;
		waitq_wake_all(&pace.changed);
	}
}

static struct demand *first_joined(void)
{
	list_for_each(demand, &keeper.demands, struct demand, link)
		if (demand->joined)
			return demand;
	return NULL;
}

/* Demands come and go whenever this yields. */
static void judge_demands(struct round *round, bool owes_all)
{
	for (struct demand *demand; (demand = first_joined()); round_share_loop()) {
		demand->joined = false;
		if (!round->interrupted && demand_judge(demand, round, &keeper.errors, owes_all))
			end_demand(demand);
	}
}

static void run_round(void)
{
	struct round round = { .filter = keeper.filter, .pinned = keeper.outrun_rounds >= OUTRUN_ROUNDS };
	const uint64_t freeings = pace.freeings;
	const bool hurried = pace.wants_room, owes_all = keeper.widened;

	take_demands(&round);
	round.drafts_due = monotonic_ns() >= keeper.drafts_due_ns;
	if (!round.scope.count)
		keeper.due_ns = NO_DEADLINE;
	news_progress();
	keeper.running = true;
	round_run(&round);
	keeper.running = false;
	keeper.widened = round.widened || (keeper.widened && (round.scope.count || round.interrupted));
	if (!round.scope.count && !round.interrupted)
		keep_errors(&round);
	judge_demands(&round, owes_all);
	if (hurried)
		end_hurry(&round, freeings);
	plan_next(&round);
	set_pace();
	round_free(&round);
	scope_clear(&round.scope);
	scope_clear(&round.claimed);
	shadow_forget_paths();
	if (round.again)
		fiber_sleep(RETRY_NS);
}

static void run(void *arg)
{
	(void)arg;
	while (!pace.stopped)
		if (!list_empty(&keeper.demands) || pace.wants_room || monotonic_ns() >= keeper.due_ns)
			run_round();
		else
			waitq_wait(&pace.changed, keeper.due_ns);
}

void keeper_start(const struct filter *filter)
{
	keeper.filter = filter;
	fiber_spawn(run, NULL);
}

void keeper_stop(void)
{
	pace.stopped = true;
	waitq_wake_all(&pace.changed);
	waitq_wake_all(&keeper.judged);
}

static bool is_silent(int64_t timeouts)
{
	return keeper.running && awake_ns() - news_progress_ns() > timeouts * job.timeout_ns;
}

static void add_silence(struct lines *lines)
{
	char *path = acts_busy_path();

	path = path ? path : writes_busy_path();
	lines_add(lines, "cannot write back %s: The backing directory has not answered for %lld s",
		  path ? path : job.backing_path, (awake_ns() - news_progress_ns()) / NS_PER_S);
	free(path);
}

void keeper_submit(struct demand *demand)
{
	list_append(&keeper.demands, &demand->link);
	set_pace();
}

bool keeper_await(struct demand *demand, int64_t deadline_ns)
{
	if (!demand->ended && !pace.stopped)
		waitq_wait(&keeper.judged, deadline_ns);
	if (demand->ended || (!pace.stopped && !is_silent(HUNG_TIMEOUTS)))
		return demand->ended;
	demand->hung = !pace.stopped;
	if (pace.stopped)
		lines_add(&demand->failures, "the job is stopping");
	else
		add_silence(&demand->failures);
	end_demand(demand);
	return true;
}

void keeper_withdraw(struct demand *demand)
{
	list_remove(&demand->link);
	demand_clear(demand);
	set_pace();
}

/* A round that is under way may have been planned before the writer's data came, so only the next one can say no. */
int keeper_hurry(void)
{
	const uint64_t freeings = pace.freeings, vain = keeper.vain_hurries + keeper.running;

	while (freeings == pace.freeings && keeper.vain_hurries <= vain && !pace.stopped && !is_silent(HUNG_TIMEOUTS)) {
		if (!pace.wants_room)
			waitq_wake_all(&pace.changed);
		pace.wants_room = pace.wants_sweep = true;
		waitq_wait(&pace.changed, monotonic_ns() + job.timeout_ns);
	}
	return freeings == pace.freeings ? -ENOSPC : 0;
}

/* Takes the lines. */
static void report_lines(json_t *status, const char *key, const char *count_key, struct lines *lines)
{
	json_t *array = json_array();

	lines_copy(lines, array);
	json_object_set_new(status, key, array);
	json_object_set_new(status, count_key, json_integer((json_int_t)lines->count));
	lines_clear(lines);
}

void keeper_report(json_t *status)
{
	struct lines lines = { 0 };

	if (is_silent(SLOW_TIMEOUTS))
		add_silence(&lines);
	lines_add_all(&lines, &keeper.errors);
	lines_add_all(&lines, &keeper.busy_files);
	report_lines(status, "errors", "error_count", &lines);
	writes_list_slow(&lines);
	lines_add_all(&lines, &keeper.open_files);
	report_lines(status, "waiting", "waiting_count", &lines);
	json_object_set_new(status, "written_bytes", json_integer((json_int_t)pace.written_bytes));
	json_object_set_new(status, "written_files", json_integer((json_int_t)pace.written_files));
}
