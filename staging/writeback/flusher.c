#include "staging/writeback/flusher.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "staging/writeback/pass.h"

#define DELAY_NS NS_PER_S
#define AGAIN_NS (200 * NS_PER_MS)
#define RETRY_NS (10 * NS_PER_MS)
#define MOST_BACKOFF_NS (16 * NS_PER_S)
/* Writes to an open file reach no daemon, so its temporary file is renewed by the clock; less often while nothing comes
 * of it.
 */
#define TEMPS_NS (3 * NS_PER_S)
#define MOST_TEMPS_NS (96 * NS_PER_S)
#define OUTRUN_PASSES 2
#define CHANGING_ATTEMPTS 5
#define HURRY_ATTEMPTS 5
/* In timeouts: a silent backing directory shows in `status`, and then fails those who wait for it. */
#define SLOW_TIMEOUTS 3
#define HUNG_TIMEOUTS 12

static struct {
	const struct filter *filter;
	struct list requests;
	struct waitq judged;
	int64_t due_ns, not_before_ns, backoff_ns, temps_due_ns, temps_pause_ns;
	uint64_t temps_bytes; /* written, when they were last due */
	unsigned int outrun_passes, hurry_attempts;
	uint64_t vain_hurries;
	int64_t mending_since_ns; /* when passes began to fail for transient causes; or 0 */
	bool running, was_express, had_open, widened, drained;
	struct message_list errors, busy_files, open_files;
} flusher = { .due_ns = NO_DEADLINE, .temps_pause_ns = TEMPS_NS };

static void plan_pass(int64_t time_ns)
{
	flusher.due_ns = MIN(flusher.due_ns, MAX(time_ns, flusher.not_before_ns));
	waitq_wake_all(&pace.changed);
}

void flusher_wake(void)
{
	plan_pass(monotonic_ns() + DELAY_NS);
}

static bool wants_express(const struct flush_request *request)
{
	return request->scope.count && !request->tried_express;
}

static void set_pace(void)
{
	pace.urgent = pace.express_asks = false;
	list_for_each(request, &flusher.requests, struct flush_request, link) {
		pace.urgent |= !wants_express(request);
		pace.express_asks |= wants_express(request) && !request->joined;
	}
	waitq_wake_all(&pace.changed);
}

static void end_request(struct flush_request *request)
{
	flusher.drained = request->final && !request->failures.count;
	request->ended = true;
	list_remove(&request->link);
	waitq_wake_all(&flusher.judged);
}

static void keep_errors(struct flush_pass *pass)
{
	struct message_list errors = { 0 };

	pass_list_errors(pass, &errors);
	for (size_t i = 0; i < json_array_size(errors.kept) && !json_equal(errors.kept, flusher.errors.kept); i++) {
		char *line = json_bytes_dup(json_array_get(errors.kept, i));

		log_error("%s", line);
		free(line);
	}
	messages_clear(&flusher.errors);
	flusher.errors = errors;
	messages_clear(&flusher.busy_files);
	messages_clear(&flusher.open_files);
	pass_list_delays(pass, &flusher.busy_files, &flusher.open_files);
	/* Nobody waits for a node that is lost. */
	if (!pass->transient_failure || pass->barrier_ns == INT64_MIN)
		flusher.mending_since_ns = 0;
	else if (!flusher.mending_since_ns)
		flusher.mending_since_ns = awake_ns();
}

static void take_requests(struct flush_pass *pass)
{
	const bool others_wait = pace.urgent || pace.wants_room || monotonic_ns() >= flusher.due_ns;
	const bool express = pace.express_asks && !(flusher.was_express && others_wait);

	list_for_each(request, &flusher.requests, struct flush_request, link) {
		request->joined = express == wants_express(request);
		if (!request->joined)
			continue;
		pass->flushing = true;
		pass->pinned |= request->attempts > (request->scope.count ? 1 : 0) && !request->final;
		pass->impatient |= request->attempts >= CHANGING_ATTEMPTS;
		pass->tidying |= request->tidy;
		pass->discards |= request->tidy && !flusher.drained;
		pass->audits |= request->audit == AUDIT_DUE && request->final;
		if (request->audit == AUDIT_DUE)
			scope_add(&pass->claimed, request->scope.paths, request->scope.count);
		if (express)
			scope_add(&pass->scope, request->scope.paths, request->scope.count);
	}
	/* Neither kind of pass may keep the other from getting anywhere. */
	if (express || flusher.was_express)
		pass->patient_until_ns = monotonic_ns() + DELAY_NS;
	flusher.was_express = express;
	set_pace();
}

static void plan_next(const struct flush_pass *pass)
{
	const int64_t now = monotonic_ns();

	if (pass->scope.count || pass->interrupted) {
		plan_pass(now + (pass->scope.count ? DELAY_NS : 0));
		return;
	}
	flusher.outrun_passes = pass->outrun && !pass->pinned ? flusher.outrun_passes + 1 : 0;
	flusher.backoff_ns = flusher.errors.count ? MIN(MAX(2 * flusher.backoff_ns, DELAY_NS), MOST_BACKOFF_NS) : 0;
	flusher.not_before_ns = now + flusher.backoff_ns;
	flusher.due_ns = MAX(flusher.due_ns, flusher.not_before_ns);
	if (pass->temps_due) {
		const bool idle = pass->has_open && flusher.temps_bytes == pace.written_bytes && flusher.had_open;

		flusher.temps_pause_ns = idle ? MIN(2 * flusher.temps_pause_ns, MOST_TEMPS_NS) : TEMPS_NS;
		flusher.temps_due_ns = now + flusher.temps_pause_ns;
		flusher.temps_bytes = pace.written_bytes;
		flusher.had_open = pass->has_open;
	}
	if (pass->again || pass->outrun || flusher.errors.count)
		plan_pass(now + AGAIN_NS);
	if (pass->has_open)
		plan_pass(flusher.temps_due_ns);
	if (pass->logs_due_ns)
		plan_pass(pass->logs_due_ns);
}

static void end_hurry(const struct flush_pass *pass, uint64_t freeings)
{
	if (pass->scope.count || pass->interrupted || freeings != pace.freeings)
		flusher.hurry_attempts = 0;
	else if (flusher.mending_since_ns && awake_ns() < flusher.mending_since_ns + HUNG_TIMEOUTS * job.timeout_ns)
		waitq_wait(&pace.changed, awake_ns() + MIN(DELAY_NS, job.timeout_ns));
	else if (!pass->again || ++flusher.hurry_attempts >= HURRY_ATTEMPTS) {
		flusher.hurry_attempts = 0;
		flusher.vain_hurries++;
		pace.wants_room = pace.wants_sweep = false;
		waitq_wake_all(&pace.changed);
	}
}

static struct flush_request *first_joined(void)
{
	list_for_each(request, &flusher.requests, struct flush_request, link)
		if (request->joined)
			return request;
	return NULL;
}

/* Flush requests come and go whenever this yields. */
static void review_requests(struct flush_pass *pass, bool awaits_all)
{
	for (struct flush_request *request; (request = first_joined()); pass_yield()) {
		request->joined = false;
		if (!pass->interrupted && flush_request_review(request, pass, &flusher.errors, awaits_all))
			end_request(request);
	}
}

static void run_pass(void)
{
	struct flush_pass pass = { .filter = flusher.filter, .pinned = flusher.outrun_passes >= OUTRUN_PASSES };
	const uint64_t freeings = pace.freeings;
	const bool hurried = pace.wants_room, awaits_all = flusher.widened;

	take_requests(&pass);
	pass.temps_due = monotonic_ns() >= flusher.temps_due_ns;
	if (!pass.scope.count)
		flusher.due_ns = NO_DEADLINE;
	report_progress();
	flusher.running = true;
	pass_run(&pass);
	flusher.running = false;
	flusher.widened = pass.widened || (flusher.widened && (pass.scope.count || pass.interrupted));
	if (!pass.scope.count && !pass.interrupted)
		keep_errors(&pass);
	review_requests(&pass, awaits_all);
	if (hurried)
		end_hurry(&pass, freeings);
	plan_next(&pass);
	set_pace();
	pass_free(&pass);
	scope_clear(&pass.scope);
	scope_clear(&pass.claimed);
	index_forget_paths();
	if (pass.again)
		fiber_sleep(RETRY_NS);
}

static void run(void *arg)
{
	(void)arg;
	while (!pace.stopped)
		if (!list_empty(&flusher.requests) || pace.wants_room || monotonic_ns() >= flusher.due_ns)
			run_pass();
		else
			waitq_wait(&pace.changed, flusher.due_ns);
}

void flusher_start(const struct filter *filter)
{
	flusher.filter = filter;
	pace.started = true;
	fiber_spawn(run, NULL);
}

void flusher_stop(void)
{
	pace.stopped = true;
	waitq_wake_all(&pace.changed);
	waitq_wake_all(&flusher.judged);
}

static bool is_silent(int64_t timeouts)
{
	return flusher.running && awake_ns() - report_progress_ns() > timeouts * job.timeout_ns;
}

static void add_silence(struct message_list *lines)
{
	char *path = oplog_busy_path();

	path = path ? path : writes_busy_path();
	messages_add(lines, "cannot write back %s: The backing directory has not answered for %lld s",
		     path ? path : job.backing_path, (awake_ns() - report_progress_ns()) / NS_PER_S);
	free(path);
}

void flusher_submit(struct flush_request *request)
{
	list_append(&flusher.requests, &request->link);
	set_pace();
}

bool flusher_await(struct flush_request *request, int64_t deadline_ns)
{
	if (!request->ended && !pace.stopped)
		waitq_wait(&flusher.judged, deadline_ns);
	if (request->ended || (!pace.stopped && !is_silent(HUNG_TIMEOUTS)))
		return request->ended;
	request->hung = !pace.stopped;
	if (pace.stopped)
		messages_add(&request->failures, "the job is stopping");
	else
		add_silence(&request->failures);
	end_request(request);
	return true;
}

void flusher_withdraw(struct flush_request *request)
{
	list_remove(&request->link);
	flush_request_clear(request);
	set_pace();
}

/* A pass that is under way may have been planned before the writer's data came, so only the next one can say no. */
int flusher_hurry(void)
{
	const uint64_t freeings = pace.freeings, vain = flusher.vain_hurries + flusher.running;

	while (freeings == pace.freeings && flusher.vain_hurries <= vain && !pace.stopped &&
	       !is_silent(HUNG_TIMEOUTS)) {
		if (!pace.wants_room)
			waitq_wake_all(&pace.changed);
		pace.wants_room = pace.wants_sweep = true;
		waitq_wait(&pace.changed, monotonic_ns() + job.timeout_ns);
	}
	return freeings == pace.freeings ? -ENOSPC : 0;
}

/* Takes the lines. */
static void report_lines(json_t *status, const char *key, const char *count_key, struct message_list *lines)
{
	json_t *array = json_array();

	messages_copy(lines, array);
	json_object_set_new(status, key, array);
	json_object_set_new(status, count_key, json_integer((json_int_t)lines->count));
	messages_clear(lines);
}

void flusher_report(json_t *status)
{
	struct message_list lines = { 0 };

	if (is_silent(SLOW_TIMEOUTS))
		add_silence(&lines);
	messages_add_all(&lines, &flusher.errors);
	messages_add_all(&lines, &flusher.busy_files);
	report_lines(status, "errors", "error_count", &lines);
	writes_list_slow(&lines);
	messages_add_all(&lines, &flusher.open_files);
	report_lines(status, "waiting", "waiting_count", &lines);
	json_object_set_new(status, "written_bytes", json_integer((json_int_t)pace.written_bytes));
	json_object_set_new(status, "written_files", json_integer((json_int_t)pace.written_files));
}
