/*
 * Takes up the transfers that were queued or running when this node's daemon was killed. Each keeps its ID, and goes
 * over its pairs again; the sync state says what is done already.
 */
#include <stdlib.h>
#include <string.h>

#include "staging/common/view.h"
#include "staging/transfer/staging.h"
#include "staging/transfer/transfer.h"

struct killed {
	uint64_t id;
	json_t *spec;
};

/* The sources' digests of the transfers that failed or were resumed, and whose commands have not been repeated since.
 */
static uint64_t *digests;
static size_t nr_digests;

static int by_start(const void *one, const void *other)
{
	const struct killed *a = one, *b = other;
	const int64_t x = json_get_int(a->spec, "begun_ns"), y = json_get_int(b->spec, "begun_ns");

	return x != y ? (x > y) - (x < y) : (a->id > b->id) - (a->id < b->id);
}

void recheck_view(struct options *options)
{
	options->same_view = options->view == view_of_mounts();
	if (options->same_view)
		options->origin = job.self;
}

void resume_expect_repeat(uint64_t sources_digest)
{
	digests = xrealloc(digests, (nr_digests + 1) * sizeof(*digests));
	digests[nr_digests++] = sources_digest;
}

static void resume(const struct killed *killed)
{
	/* Its pairs cover all that had failed so far. */
	if (transfer_revive(killed->id, killed->spec))
		history_drop_rows(KEY_FAILED_OUT, killed->id);
}

static bool is_unfinished(const struct transfer_record *record)
{
	return !strcmp(record->state, "queued") || !strcmp(record->state, "running");
}

static void resume_all(void)
{
	struct killed *killed = NULL;
	size_t count = 0;

	for (uint64_t id = 0; !history_next_with(KEY_SPEC, &id); id++) {
		struct transfer_record record;
		json_t *spec = NULL;
		int err = history_load(id, &record);

		if (is_unfinished(&record))
			err = history_get_json(KEY_SPEC, id, &spec);
		if (spec) {
			killed = xrealloc(killed, (count + 1) * sizeof(*killed));
			killed[count++] = (struct killed){ id, spec };
		} else if (!unless_absent(err)) {
			history_drop_row(KEY_SPEC, id, 0);
		}
		json_decref(record.json);
	}
	if (count)
		qsort(killed, count, sizeof(*killed), by_start);
	for (size_t i = 0; i < count; i++) {
		resume(&killed[i]);
		json_decref(killed[i].spec);
	}
	free(killed);
}

static void recall_failed_outs(enum key_kind kind)
{
	for (uint64_t id = 0; !history_next_with(kind, &id); id++) {
		struct transfer_record record;

		history_load(id, &record);
		resume_expect_repeat(record.sources_digest);
		json_decref(record.json);
	}
}

void resume_init(void)
{
	resume_all();
	recall_failed_outs(KEY_PAIR);
	recall_failed_outs(KEY_FAILED_OUT);
	for (uint64_t id = 0; !history_next_with(KEY_PAIR, &id); id++) {
		struct transfer_record record;

		if (history_load(id, &record) == -ENOENT)
			history_forget(id);
		else if (record.ran_through)
			history_drop_rows(KEY_PAIR, id);
		else if (is_unfinished(&record) && !transfer_find(id))
			history_set_state(id, "killed");
		json_decref(record.json);
	}
	for (uint64_t id = 0; !history_next_with(KEY_LINK, &id); id++)
		history_drop_rows(KEY_LINK, id);
}

bool resume_is_repeated_by(const struct transfer *transfer)
{
	const size_t before = nr_digests;

	for (size_t i = nr_digests; i-- > 0;)
		if (digests[i] == transfer->sources_digest)
			digests[i] = digests[--nr_digests];
	return nr_digests < before;
}
