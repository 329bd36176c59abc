/* Transfers in words and as JSON. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "staging/transfer/staging.h"
#include "staging/transfer/transfer.h"

#define MOST_LISTED 1000
#define MOST_IN_HISTORY 100

const char *const state_names[] = { "draft", "queued", "running", "done", "failed", "interrupted", "cancelled" };

void transfer_fail(struct transfer *transfer, const char *format, ...)
{
	struct reason why;
	json_t *note;
	va_list args;

	va_start(args, format);
	vsnprintf(why.text, sizeof(why.text), format, args);
	va_end(args);
	transfer->counts[COUNT_FAILED]++;
	transfer->all_in_doubt = true;
	note = json_pack("{s:s, s:o}", "kind", "failure", "message", json_bytes(why.text));
	transfer_note(transfer, note);
	json_decref(note);
}

void transfer_warn(struct transfer *transfer, const char *format, ...)
{
	struct reason why;
	json_t *note;
	va_list args;

	va_start(args, format);
	vsnprintf(why.text, sizeof(why.text), format, args);
	va_end(args);
	note = json_pack("{s:s, s:o, s:b}", "kind", "warning", "message", json_bytes(why.text), "unique", true);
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
	const int64_t until_ns = transfer->ended_ns ? transfer->ended_ns : monotonic_ns();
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

/* Without its list of nodes. NULL if there is none, or it cannot be read. */
static json_t *description_of(uint64_t id)
{
	const struct transfer *transfer = transfer_find(id);
	struct transfer_record record = { 0 };
	json_t *description;

	if (!transfer)
		history_load(id, &record);
	description = transfer ? transfer_describe(transfer) : json_incref(record.description);
	json_object_del(description, "nodes");
	json_decref(record.json);
	return description;
}

json_t *staging_transfers(void)
{
	json_t *list = json_array();

	for (uint64_t id = 0; json_array_size(list) < MOST_LISTED && !history_next_with(KEY_UNWAITED, &id); id++)
		json_array_append_new(list, description_of(id));
	return list;
}

json_t *staging_history(void)
{
	json_int_t count = 0, unfinished = 0, files = 0, bytes = 0;
	const uint64_t misreads = db_misreads();
	json_t *latest = json_array();

	for (uint64_t id = 0; !history_next_with(KEY_TRANSFER, &id); id++) {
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
	/* What could not be read may not have finished. */
	unfinished += db_misreads() != misreads;
	return json_pack("{s:I, s:I, s:I, s:I, s:o}", "count", count, "unfinished", unfinished, "files", files, "bytes",
			 bytes, "latest", latest);
}
