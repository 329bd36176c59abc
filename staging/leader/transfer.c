/* The life of a transfer on the leader, from its draft to its record; and the order among transfers. */
#include "staging/leader/transfer.h"

#include <assert.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/job/text.h"
#include "staging/engine/engine.h"
#include "staging/staging.h"

#define DRAFT_NS (600 * NS_PER_S)
#define STOP_NS (15 * NS_PER_S)
#define MOST_LISTED 1000
#define MOST_IN_HISTORY 100

static const char *const state_names[] = { "draft", "queued", "running", "done", "failed", "interrupted", "cancelled" };

static struct list transfers;
static struct waitq transfers_changed;
static bool closed;

static void set_state(struct transfer *transfer, enum state state)
{
	assert(state > transfer->state && !transfer_ended(transfer));
	transfer->state = state;
	waitq_wake_all(&transfer->changed);
	waitq_wake_all(&transfers_changed);
}

struct transfer *transfer_find(uint64_t id)
{
	list_for_each(transfer, &transfers, struct transfer, link)
		if (transfer->id == id)
			return transfer;
	return NULL;
}

void transfer_put(struct transfer *transfer)
{
	if (--transfer->refs)
		return;
	for (size_t i = 0; i < transfer->nr_spans; i++)
		free(transfer->spans[i].path);
	options_clear(&transfer->options);
	json_decref(transfer->spec);
	json_decref(transfer->notes);
	json_decref(transfer->plan);
	free(transfer->shown[SOURCE]);
	free(transfer->shown[TARGET]);
	free(transfer->members);
	free(transfer);
}

void transfer_drop_draft(struct transfer *transfer)
{
	const uint64_t id = transfer->id;

	list_remove(&transfer->link);
	transfer_put(transfer);
	history_forget(id);
}

/* Their stagectl has died on the way. */
static void drop_old_draft(void)
{
	list_for_each(transfer, &transfers, struct transfer, link) {
		if (transfer->state == STATE_DRAFT && monotonic_ns() > transfer->made_ns + DRAFT_NS) {
			transfer_drop_draft(transfer);
			return;
		}
	}
}

int transfer_new(json_t *spec, struct transfer **made, struct reason *why)
{
	struct transfer *transfer;
	int err;

	drop_old_draft();
	if (closed)
		return reason_set(why, -ESHUTDOWN, "the job is being taken down, and starts no more transfers");
	transfer = xcalloc(1, sizeof(*transfer));
	transfer->refs = 1;
	transfer->made_ns = monotonic_ns();
	transfer->spec = json_deep_copy(spec);
	transfer->notes = json_array();
	transfer->plan = json_array();
	json_object_set_new(transfer->spec, "conflict_mark", json_integer((uint32_t)(realtime_ns() / NS_PER_US)));
	err = options_parse(transfer->spec, &transfer->options, why);
	if (!err && (err = history_next_id(&transfer->id)))
		reason_set(why, err, "%s: cannot record the transfer in the store: %s", job.nodes[job.self].host,
			   strerror(-err));
	if (err) {
		transfer_put(transfer);
		return err;
	}
	list_append(&transfers, &transfer->link);
	*made = transfer;
	return 0;
}

/* Many trees are summed up as one that holds them all, which at worst makes a transfer wait without need. */
static void add_span(struct transfer *transfer, const char *path, bool inside, bool changes)
{
	for (size_t i = transfer->nr_spans; transfer->nr_spans >= MOST_SPANS && i-- > 0;) {
		if (transfer->spans[i].inside == inside && transfer->spans[i].changes == changes) {
			path_widen(transfer->spans[i].path, path);
			return;
		}
	}
	transfer->spans[transfer->nr_spans++] = (struct span){ xstrdup(path), inside, changes };
}

int transfer_add(struct transfer *transfer, const struct pair *pairs, size_t count)
{
	const uint64_t serial = transfer->nr_pairs;

	for (const struct pair *pair = pairs; pair < pairs + count; pair++) {
		const bool out = pair->flags & PAIR_OUT;

		for (int end = SOURCE; end <= TARGET; end++) {
			const bool inside = out == (end == SOURCE);

			add_span(transfer, pair->path[end], inside,
				 end == TARGET || (inside && transfer->options.remove));
			if (!transfer->nr_pairs)
				transfer->shown[end] = xasprintf("%s%.4096s", inside ? transfer->options.mount : "",
								 inside && !pair->path[end][1] ? "" : pair->path[end]);
		}
		transfer->directions[out] = true;
		transfer->sources_digest += path_hash(pair->path[SOURCE]) + (pair->flags & PAIR_INTO);
		transfer->nr_pairs++;
	}
	return history_put_pairs(KEY_PAIR, transfer->id, serial, pairs, count);
}

static bool clash(const struct transfer *one, const struct transfer *other)
{
	for (const struct span *a = one->spans; a < one->spans + one->nr_spans; a++)
		for (const struct span *b = other->spans; b < other->spans + other->nr_spans; b++)
			if (a->inside == b->inside && (a->changes || b->changes) &&
			    (path_within(a->path, b->path) || path_within(b->path, a->path)))
				return true;
	return false;
}

/* The last of the earlier transfers that this one has to wait for. */
static struct transfer *blocker(const struct transfer *transfer)
{
	for (struct list *link = transfer->link.prev; link != &transfers; link = link->prev) {
		struct transfer *earlier = container_of(link, struct transfer, link);

		if (earlier->state != STATE_DRAFT && !transfer_ended(earlier) && clash(transfer, earlier))
			return earlier;
	}
	return NULL;
}

static void live(void *arg)
{
	struct transfer *transfer = arg;

	while (!transfer->stop && blocker(transfer))
		waitq_wait(&transfers_changed, NO_DEADLINE);
	transfer->members = xcalloc(job.nr_nodes, sizeof(*transfer->members));
	transfer->started_ns = monotonic_ns();
	set_state(transfer, STATE_RUNNING);
	if (!transfer->stop && !transfer->counts[COUNT_FAILED])
		transfer_run(transfer);
	while (json_array_size(transfer->plan) && !transfer->stop)
		waitq_wait(&transfer->changed, NO_DEADLINE);
	transfer_end(transfer);
}

int transfer_start(struct transfer *transfer)
{
	int err;

	set_state(transfer, STATE_QUEUED);
	err = closed ? -ESHUTDOWN : history_save(transfer);
	if (err)
		return err;
	list_remove(&transfer->link);
	list_append(&transfers, &transfer->link);
	fiber_spawn(live, transfer);
	return 0;
}

void transfer_end(struct transfer *transfer)
{
	static const enum state stopped[] = {
		[STOP_INTERRUPTED] = STATE_INTERRUPTED, [STOP_CANCELLED] = STATE_CANCELLED
	};
	const enum stop stop = transfer->stop;
	const bool ran_through = !stop && !transfer->owes_all;
	const bool passing = transfer->options.sweep || transfer->options.dry_run;

	history_drop_rows(KEY_LINK, transfer->id);
	if (ran_through && !passing && transfer->directions[true])
		owed_settle(transfer);
	if (ran_through || passing)
		history_drop_rows(KEY_PAIR, transfer->id);
	transfer->ended_ns = monotonic_ns();
	set_state(transfer, stop ? stopped[stop] : transfer->counts[COUNT_FAILED] ? STATE_FAILED : STATE_DONE);
	/* One that cannot be recorded stays in memory. */
	if (!history_save(transfer)) {
		list_remove(&transfer->link);
		transfer_put(transfer);
	}
}

static int tell_to_stop(void *arg, size_t node)
{
	const struct transfer *transfer = arg;
	struct message message = { .kind = MSG_STOP, .transfer = transfer->id, .args = { transfer->stop } };

	if (transfer->members[node].joined)
		message_send(node, &message);
	return 0;
}

static void spread_stop(void *arg)
{
	fiber_each(job.nr_nodes, 64, tell_to_stop, arg);
	transfer_put(arg);
}

void transfer_stop(struct transfer *transfer, enum stop stop)
{
	if (stop <= transfer->stop || transfer_ended(transfer))
		return;
	transfer->stop = stop;
	transfer->was_interrupted |= stop == STOP_INTERRUPTED;
	waitq_wake_all(&transfer->changed);
	waitq_wake_all(&transfers_changed);
	if (transfer->members) {
		transfer->refs++;
		fiber_spawn(spread_stop, transfer);
	}
}

void transfer_fail(struct transfer *transfer, const char *format, ...)
{
	struct reason why;
	json_t *note;
	va_list args;

	va_start(args, format);
	vsnprintf(why.text, sizeof(why.text), format, args);
	va_end(args);
	transfer->counts[COUNT_FAILED]++;
	transfer->owes_all = true;
	note = json_pack("{s:s, s:o}", "kind", "failure", "message", json_bytes(why.text));
	transfer_note(transfer, note);
	json_decref(note);
}

void description_set_state(json_t *description, const char *state)
{
	char *source = json_get_bytes(description, "source"), *target = json_get_bytes(description, "target");
	const int64_t total = json_get_int(description, "total_bytes"), done = json_get_int(description, "done_bytes");
	const int64_t others = json_get_int(description, "pairs") - 1;
	char *more = others > 0 ? xasprintf(" and %" PRId64 " more", others) : xstrdup("");
	char *line = xasprintf("%" PRId64 ": %s %s to %s%s: %s, %" PRId64 " of %" PRId64 " files, %s of %s",
			       json_get_int(description, "id"), json_get_word(description, "direction"),
			       source ? source : "nothing", target ? target : "nowhere", more, state,
			       json_get_int(description, "files"), json_get_int(description, "total_files"),
			       size_text(done).text, size_text(total).text);

	json_object_set_new(description, "state", json_string(state));
	json_object_set_new(description, "line", json_bytes(line));
	free(line);
	free(more);
	free(source);
	free(target);
}

json_t *transfer_describe(const struct transfer *transfer)
{
#define COUNT_KEY(name, key) key,
	static const char *const keys[] = { COUNTS(COUNT_KEY) };
#undef COUNT_KEY
	const int64_t until_ns = transfer_ended(transfer) ? transfer->ended_ns : monotonic_ns();
	const char *direction = !transfer->directions[true] ? "in" : transfer->directions[false] ? "in and out" : "out";
	json_t *nodes = json_array();
	json_t *json =
		json_pack("{s:I, s:s, s:o, s:o, s:I, s:f, s:I}", "id", (json_int_t)transfer->id, "direction", direction,
			  "source", json_bytes(transfer->shown[SOURCE]), "target", json_bytes(transfer->shown[TARGET]),
			  "pairs", (json_int_t)transfer->nr_pairs, "seconds",
			  transfer->started_ns ? (double)(until_ns - transfer->started_ns) / NS_PER_S : 0.0, "warned",
			  (json_int_t)transfer->nr_warnings);

	for (size_t i = 0; i < NR_PUBLIC_COUNTS; i++)
		json_object_set_new(json, keys[i], json_integer((json_int_t)transfer->counts[i]));
	/* A file that was tried again has been counted twice. */
	if (transfer->counts[COUNT_DONE_BYTES] > transfer->counts[COUNT_TOTAL_BYTES])
		json_object_set(json, "done_bytes", json_object_get(json, "total_bytes"));
	for (uint32_t node = 0; transfer->members && node < job.nr_nodes && json_array_size(nodes) < MOST_LISTED;
	     node++)
		if (transfer->members[node].bytes)
			json_array_append_new(nodes, json_pack("{s:i, s:I}", "node", (int)node, "bytes",
							       (json_int_t)transfer->members[node].bytes));
	json_object_set_new(json, "nodes", nodes);
	if (transfer->options.dry_run)
		json_object_set_new(json, "dry_run", json_true());
	description_set_state(json, state_names[transfer->state]);
	return json;
}

void staging_init(void)
{
	engine_init();
	commands_init();
	if (job.self != LEADER)
		return;
	serve_init();
	history_recover();
}

int staging_wait_idle(int64_t deadline_ns)
{
	for (;;) {
		bool busy = false;

		list_for_each(transfer, &transfers, struct transfer, link)
			busy |= transfer->state != STATE_DRAFT && !transfer_ended(transfer);
		if (!busy)
			return 0;
		if (waitq_wait(&transfers_changed, deadline_ns))
			return -ETIMEDOUT;
	}
}

void staging_stop(void)
{
	const int64_t deadline_ns = monotonic_ns() + STOP_NS;

	closed = true;
	list_for_each(transfer, &transfers, struct transfer, link)
		transfer_stop(transfer, STOP_CANCELLED);
	if (staging_wait_idle(deadline_ns))
		log_warning("a cancelled transfer has not ended; it may leave temporary files");
	shares_stop(deadline_ns);
	lanes_stop();
}

/* Without its list of nodes. */
static json_t *description_of(uint64_t id)
{
	const struct transfer *transfer = transfer_find(id);
	json_t *record = transfer ? NULL : history_load(id);
	json_t *description = transfer ? transfer_describe(transfer) : json_incref(json_object_get(record, "transfer"));

	json_object_del(description, "nodes");
	json_decref(record);
	return description;
}

json_t *staging_transfers(void)
{
	json_t *list = json_array();

	for (uint64_t id = 0; json_array_size(list) < MOST_LISTED && history_next_unwaited(&id); id++)
		json_array_append_new(list, description_of(id));
	return list;
}

json_t *staging_history(void)
{
	json_int_t count = 0, unfinished = 0, files = 0, bytes = 0;
	json_t *latest = json_array();

	for (uint64_t id = 0; history_next_with(KEY_TRANSFER, &id); id++) {
		json_t *description = description_of(id);
		const char *state = json_get_word(description, "state");

		if (!description || json_get_bool(description, "dry_run")) {
			json_decref(description);
			continue;
		}
		count++;
		unfinished +=
			strcmp(state, "done") != 0 && strcmp(state, "running") != 0 && strcmp(state, "queued") != 0;
		files += json_get_int(description, "files");
		bytes += json_get_int(description, "bytes");
		json_array_append_new(latest, description);
		if (json_array_size(latest) > MOST_IN_HISTORY)
			json_array_remove(latest, 0);
		if (count % MOST_IN_HISTORY == 0)
			fiber_yield();
	}
	return json_pack("{s:I, s:I, s:I, s:I, s:o}", "count", count, "unfinished", unfinished, "files", files, "bytes",
			 bytes, "latest", latest);
}
