/*
 * stagectl calls again and again, with more paths or with none, and last of all says that the list is complete. Between
 * two calls we cannot tell that it was killed or stopped, so fetching rests when it has not called for a moment.
 */
#include "staging/prefetch/prefetch.h"

#include <stdlib.h>

#include "fs/base/clock.h"
#include "fs/base/text.h"
#include "staging/common/channels.h"

/* So many files are known beyond those that were fetched: a reader is found even that far ahead. */
#define MOST_WAITING 262144
#define MOST_FETCHING 256
#define USUAL_FETCHING 32
/* The other channels stay free for names, for reads that were not foreseen, and for writing back. */
#define USUAL_LOADING (NR_OWN_CHANNELS * 3 / 4)
#define REST_AFTER_NS NS_PER_S
#define LAPSE_NS (600 * NS_PER_S)
#define LOOK_NS (250 * NS_PER_MS)
#define END_WAIT_NS (2 * NS_PER_S)

static struct list runs;
static size_t nr_unfreed;
static struct waitq freed;
static bool closed;

bool prefetch_is_wanted(const struct prefetch *prefetch)
{
	return !prefetch->ended && (prefetch->nr_calls || monotonic_ns() < prefetch->called_ns + REST_AFTER_NS);
}

void prefetch_put(struct prefetch *prefetch)
{
	if (--prefetch->refs)
		return;
	window_free(prefetch);
	json_decref(prefetch->notes);
	free(prefetch);
	nr_unfreed--;
	waitq_wake_all(&freed);
}

void prefetch_note(struct prefetch *prefetch, const char *kind, const char *name, const char *cause)
{
	json_array_append_new(prefetch->notes,
			      json_pack("{s:s, s:o, s:s}", "kind", kind, "name", json_bytes(name), "cause", cause));
	waitq_wake_all(&prefetch->changed);
}

static void on_read(const struct handle *handle, uint64_t offset)
{
	list_for_each(prefetch, &runs, struct prefetch, link) {
		if (prefetch->ordered) {
			window_note_read(prefetch, handle, offset);
			fetch_more(prefetch);
		}
	}
}

static void end(struct prefetch *prefetch)
{
	if (prefetch->ended)
		return;
	prefetch->ended = true;
	timer_cancel(&prefetch->lapse);
	list_remove(&prefetch->link);
	if (list_empty(&runs))
		read_follower = NULL;
	waitq_wake_all(&prefetch->changed);
	prefetch_put(prefetch);
}

static void on_lapse(struct timer *timer)
{
	end(container_of(timer, struct prefetch, lapse));
}

static struct prefetch *begin(const json_t *args)
{
	static uint64_t last_id;
	const int64_t jobs = json_get_int(args, "jobs"), usual_jobs = job.backing_path ? USUAL_LOADING : USUAL_FETCHING;
	struct prefetch *prefetch = xmalloc(sizeof(*prefetch));

	/* A daemon that was restarted must not take an old number for one of its own. */
	last_id = MAX(last_id + 1, (uint64_t)realtime_ns());
	*prefetch = (struct prefetch){
		.id = last_id,
		.refs = 1,
		.ordered = json_get_bool(args, "ordered"),
		.asked_window_bytes = (uint64_t)MAX(json_get_int(args, "window"), 0),
		.patience_ns = json_get_int(args, "patience_ns"),
		.most_fetching = (size_t)MIN(jobs > 0 ? jobs : usual_jobs, MOST_FETCHING),
		.began_ns = monotonic_ns(),
		.moved_ns = awake_ns(),
		.notes = json_array(),
	};
	list_append(&runs, &prefetch->link);
	nr_unfreed++;
	if (prefetch->ordered)
		read_follower = on_read;
	return prefetch;
}

static struct prefetch *find(uint64_t id)
{
	list_for_each(prefetch, &runs, struct prefetch, link)
		if (prefetch->id == id)
			return prefetch;
	return NULL;
}

/* Brings the window and stagectl up to date. */
static int attend(struct prefetch *prefetch, struct control_call *call)
{
	size_t nr_sharing = 0;

	while (json_array_size(prefetch->notes)) {
		json_t *event = json_pack("{s:o}", "notes", prefetch->notes);

		prefetch->notes = json_array();
		control_event(call, event);
	}
	if (prefetch->ended || control_client_gone(call))
		return control_fail(call, -ESHUTDOWN, "the job is stopping");
	list_for_each(other, &runs, struct prefetch, link)
		nr_sharing += other->ordered && prefetch_is_wanted(other);
	window_update(prefetch, nr_sharing);
	fetch_more(prefetch);
	if (prefetch->next && !prefetch->nr_fetching && awake_ns() - prefetch->moved_ns > prefetch->patience_ns)
		return control_fail(call, -ETIMEDOUT,
				    "the window of %s is full, and nothing on this node reads the list: stopped before "
				    "%.600s; see --window and --patience",
				    size_text(prefetch->window_bytes).text, prefetch->next->name);
	return 0;
}

static int await(struct prefetch *prefetch, struct control_call *call, bool (*reached)(const struct prefetch *))
{
	int64_t look_ns = 0;

	do {
		if (awake_ns() >= look_ns || json_array_size(prefetch->notes) || prefetch->ended ||
		    control_client_gone(call)) {
			int err = attend(prefetch, call);

			if (err)
				return err;
			look_ns = awake_ns() + LOOK_NS;
		}
		if (!reached(prefetch))
			control_wait(call, &prefetch->changed, look_ns);
	} while (!reached(prefetch) || json_array_size(prefetch->notes));
	return 0;
}

static bool has_place(const struct prefetch *prefetch)
{
	return prefetch->nr_waiting < MOST_WAITING;
}

static bool is_done(const struct prefetch *prefetch)
{
	return !prefetch->next && !prefetch->nr_fetching;
}

int prefetch_await_place(struct prefetch *prefetch, struct control_call *call)
{
	return has_place(prefetch) && !prefetch->ended && !control_client_gone(call) ? 0
										     : await(prefetch, call, has_place);
}

static int serve_prefetch(struct control_call *call, json_t *args, json_t *reply)
{
	const uint64_t id = (uint64_t)json_get_int(args, "id");
	struct prefetch *prefetch = closed ? NULL : id ? find(id) : begin(args);
	int err;

	if (!prefetch)
		return control_fail(call, -ESHUTDOWN, "%s",
				    closed ? "the job is stopping"
					   : "the daemon has given up waiting for this command");
	prefetch->refs++;
	prefetch->nr_calls++;
	timer_cancel(&prefetch->lapse);
	err = attend(prefetch, call);
	if (!err)
		err = names_add(prefetch, call, json_object_get(args, "paths"));
	prefetch->listed_all = json_get_bool(args, "last");
	if (!err)
		err = prefetch->listed_all ? await(prefetch, call, is_done) : attend(prefetch, call);
	json_object_set_new(reply, "id", json_integer((json_int_t)prefetch->id));
	json_object_set_new(reply, "unfit_bytes", json_integer((json_int_t)MIN(prefetch->unfit_bytes, INT64_MAX)));
	prefetch->nr_calls--;
	prefetch->called_ns = monotonic_ns();
	if (err || prefetch->listed_all)
		end(prefetch);
	else if (!prefetch->ended)
		timer_set(&prefetch->lapse, prefetch->called_ns + LAPSE_NS, on_lapse);
	prefetch_put(prefetch); /* NOLINT(clang-analyzer-unix.Malloc): end() gave up another reference */
	return err;
}

void prefetch_init(void)
{
	control_serve("prefetch", serve_prefetch);
}

void prefetch_end_all(void)
{
	const int64_t deadline_ns = awake_ns() + END_WAIT_NS;

	closed = true;
	list_for_each(prefetch, &runs, struct prefetch, link)
		end(prefetch);
	while (nr_unfreed && !waitq_wait(&freed, deadline_ns))
		;
}
