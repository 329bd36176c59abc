/*
 * The daemon's side of `stagectl report`. The node that is asked passes each node's counters on as an event, so no
 * message grows with the job.
 *
 * The busiest files take three rounds: each node names its own, every node gives its counts for the best of those, and
 * the homes of the winners and of their directories give the names.
 */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "fs/client/tallies.h"
#include "fs/cluster/counters.h"
#include "fs/control/server.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/mount.h"
#include "fs/meta/inode.h"
#include "fs/storage/space.h"
#include "staging/transfer/staging.h"
#include "tools/stagefsd/node.h"

#define ASKED_AT_ONCE 256
#define NR_FILES_SHOWN 20
#define NR_FINALISTS 40

static json_t *count(uint64_t value)
{
	return json_integer((json_int_t)MIN(value, INT64_MAX));
}

static json_t *data_json(const struct counters *all, bool write)
{
	const struct data_counts *data = &all->data[write];
	json_t *sizes = json_array();

	for (size_t i = 0; i < NR_SIZE_CLASSES; i++)
		json_array_append_new(sizes, count(data->sizes[i]));
	return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "calls", count(data->calls), "bytes", count(data->bytes),
			 "ns", count(data->ns), "local_bytes", count(all->mount[write].local), "remote_bytes",
			 count(all->mount[write].remote), "sizes", sizes);
}

static json_t *direction_json(const struct counters *all, bool write)
{
	const struct reach_counts *staging = &all->staging[write];

	return json_pack("{s:o, s:{s:o, s:o}, s:{s:o, s:o, s:o}, s:{s:o, s:o, s:o}, s:o}", "daemon",
			 data_json(all, write), "passthrough", "opens", count(all->passthrough_opens[write]), "bytes",
			 count(write ? all->passthrough_bytes : 0), "preload", "grants", count(all->grants[write]),
			 "calls", count(all->preload_calls[write]), "granted_bytes", count(all->preload_bytes[write]),
			 "staging", "bytes", count(staging->local + staging->remote), "local_bytes",
			 count(staging->local), "remote_bytes", count(staging->remote), "served_bytes",
			 count(all->served_bytes[write]));
}

static json_t *io_json(const struct counters *all)
{
#define CALL_KIND_NAME(id, name) name,
	static const char *const names[] = { CALL_KINDS(CALL_KIND_NAME) };
#undef CALL_KIND_NAME
	json_t *metadata = json_object();

	for (size_t i = 0; i < NR_CALL_KINDS; i++)
		json_object_set_new(
			metadata, names[i],
			json_pack("{s:o, s:o}", "calls", count(all->calls[i].calls), "ns", count(all->calls[i].ns)));
	return json_pack("{s:o, s:o, s:o, s:o, s:o, s:o}", "write", direction_json(all, true), "read",
			 direction_json(all, false), "metadata", metadata, "opens", count(all->opens), "files_dropped",
			 count(all->files_dropped), "preload_uncounted", count(all->preload_uncounted));
}

static json_t *timeline_json(const struct counters *all, size_t nr_steps)
{
	json_t *read = json_array(), *written = json_array(), *staged = json_array(), *calls = json_array();

	for (const struct timeline_step *step = all->timeline; step < all->timeline + nr_steps; step++) {
		json_array_append_new(read, count(step->bytes[false]));
		json_array_append_new(written, count(step->bytes[true]));
		json_array_append_new(staged, count(step->staged_bytes));
		json_array_append_new(calls, count(step->calls));
	}
	return json_pack("{s:I, s:o, s:o, s:o, s:o}", "step_ns", (json_int_t)all->step_ns, "write_bytes", written,
			 "read_bytes", read, "staged_bytes", staged, "calls", calls);
}

static json_t *candidates_json(void)
{
	const struct file_counts *busiest[NR_FILES_SHOWN];
	size_t nr_files = counters_busiest(busiest, NR_FILES_SHOWN);
	json_t *list = json_array();

	for (size_t i = 0; i < nr_files; i++)
		json_array_append_new(list, json_pack("{s:o, s:o}", "ino", count(busiest[i]->ino), "weight",
						      count(file_counts_weight(busiest[i]))));
	return list;
}

static int serve_node_report(struct control_call *call, json_t *args, json_t *reply)
{
	const struct counters *all;
	struct store_space space;
	const char *reason;
	size_t nr_steps;

	(void)args;
	if (!node.store_is_open)
		return control_fail(call, -ESHUTDOWN, "it is stopping");
	space = store_space();
	tallies_collect();
	file_table_count_passthrough();
	all = counters_read(&nr_steps);
	json_object_set_new(reply, "data_path", json_string(mount_passthrough(&reason) ? "passthrough" : "direct_io"));
	json_object_set_new(reply, "elapsed_ns", json_integer(monotonic_ns() - all->started_ns));
	json_object_set_new(reply, "used_bytes", count(space.used_bytes));
	json_object_set_new(reply, "free_bytes", count(space.free_bytes));
	json_object_set_new(reply, "io", io_json(all));
	json_object_set_new(reply, "timeline", timeline_json(all, nr_steps));
	return json_object_set_new(reply, "candidates", candidates_json());
}

/* Replies with a row, or null, for each of "inos". */
static int serve_node_files(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *rows = json_array(), *ino;
	size_t i;

	(void)call;
	json_array_foreach(json_object_get(args, "inos"), i, ino) {
		const struct file_counts *file = counters_file((uint64_t)json_integer_value(ino));

		json_array_append_new(rows, !file ? json_null()
						  : json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:i, s:o}",
							      "write_bytes", count(file->bytes[true]), "read_bytes",
							      count(file->bytes[false]), "calls", count(file->calls),
							      "ns", count(file->ns), "opens", count(file->opens),
							      "passthrough_opens", count(file->passthrough_opens),
							      "granted_bytes", count(file->preload_bytes), "nodes", 1,
							      "weight", count(file_counts_weight(file))));
	}
	return json_object_set_new(reply, "files", rows);
}

/* At an inode's home. The reply has no "name" if that is no longer known. */
static int serve_node_name(struct control_call *call, json_t *args, json_t *reply)
{
	const uint64_t ino = (uint64_t)json_get_int(args, "ino");
	struct inode inode;
	const char *name;
	bool exists;

	if (!node.store_is_open)
		return control_fail(call, -ESHUTDOWN, "it is stopping");
	exists = inode_get(ino, &inode) == 0;
	name = exists ? inode.name : counters_last_name(ino, &inode.attr.parent);
	if (name) {
		json_object_set_new(reply, "name", json_bytes(name));
		json_object_set_new(reply, "parent", count(inode.attr.parent));
	}
	return json_object_set_new(reply, "removed", json_boolean(!exists || !inode.attr.nlink));
}

struct candidate {
	uint64_t ino, weight;
	json_t *row; /* of a finalist */
};

struct job_report {
	struct control_call *call;
	struct control_group group;
	struct candidate *files;
	size_t nr_files;
	json_t *finalists; /* the arguments of the second round */
};

/* Returns the reply, or NULL. */
static json_t *ask(struct job_report *report, size_t n, const char *name, json_t *args)
{
	json_t *reply = NULL;

	if (n >= job.nr_nodes || report->group.net.nodes[n].lost || control_client_gone(report->call))
		return NULL;
	if (control_ask((uint32_t)n, name, args, &reply, NULL) != 0)
		report->group.net.nodes[n].lost = true;
	return reply;
}

static int pass_node_on(struct job_report *report, uint32_t n)
{
	json_t *said = report->group.replies[n], *file;
	json_t *row = json_pack("{s:i, s:o, s:s}", "node", (int)n, "host", json_bytes(job.nodes[n].host), "state",
				said ? "up" : "down");
	size_t i;

	json_array_foreach(json_object_get(said, "candidates"), i, file)
		if (i < NR_FILES_SHOWN)
			report->files[report->nr_files++] =
				(struct candidate){ .ino = (uint64_t)json_get_int(file, "ino"),
						    .weight = (uint64_t)json_get_int(file, "weight") };
	json_object_del(said, "candidates");
	json_object_update(row, said);
	report->group.net.nodes[n].lost = !said;
	report->group.replies[n] = NULL;
	json_decref(said);
	return control_event(report->call, row);
}

/* A few at a time, since their reports are large. */
static int pass_nodes_on(struct job_report *report)
{
	int err = 0;

	for (uint32_t n = 0; !err && n < job.nr_nodes; n++) {
		if (n % ASKED_AT_ONCE == 0)
			control_ask_range(&report->group, n, MIN(n + ASKED_AT_ONCE, job.nr_nodes), "node-report", NULL);
		err = pass_node_on(report, n);
	}
	return err;
}

static int by_ino(const void *first, const void *second)
{
	const struct candidate *a = first, *b = second;

	return (a->ino > b->ino) - (a->ino < b->ino);
}

static int by_weight(const void *first, const void *second)
{
	const struct candidate *a = first, *b = second;

	return a->weight == b->weight ? by_ino(a, b) : a->weight < b->weight ? 1 : -1;
}

static void choose_finalists(struct job_report *report)
{
	struct candidate *files = report->files;
	json_t *inos = json_array();
	size_t kept = 0;

	qsort(files, report->nr_files, sizeof(*files), by_ino);
	for (size_t i = 0; i < report->nr_files; i++)
		if (kept && files[kept - 1].ino == files[i].ino)
			files[kept - 1].weight += files[i].weight;
		else
			files[kept++] = files[i];
	qsort(files, kept, sizeof(*files), by_weight);
	report->nr_files = MIN(kept, NR_FINALISTS);
	for (size_t i = 0; i < report->nr_files; i++) {
		files[i].row = json_pack("{s:n, s:b}", "path", "removed", false);
		json_array_append_new(inos, count(files[i].ino));
	}
	report->finalists = json_pack("{s:o}", "inos", inos);
}

static void add_node_files(struct job_report *report, const json_t *said)
{
	const char *key;
	json_t *value;

	for (size_t i = 0; i < report->nr_files; i++) {
		json_t *sum = report->files[i].row, *share = json_array_get(json_object_get(said, "files"), i);

		json_object_foreach(share, key, value)
			json_object_set_new(
				sum, key,
				count((uint64_t)json_get_int(sum, key) + (uint64_t)json_integer_value(value)));
	}
}

/* Puts the name that `said` holds before `*path`. Returns its directory, or 0 if it holds none. */
static uint64_t prepend_name(const json_t *said, char **path)
{
	char *name = json_get_bytes(said, "name"), *longer;

	if (!name)
		return 0;
	longer = xasprintf("/%s%s", name, *path);
	free(*path);
	free(name);
	*path = longer;
	return (uint64_t)json_get_int(said, "parent");
}

static int name_file(void *arg, size_t i)
{
	struct job_report *report = arg;
	const struct candidate *file = &report->files[i];
	char *path = xstrdup(""), *whole;
	uint64_t ino = file->ino;

	/* The limit also ends the circle that renames during the walk could make. */
	while (ino > ROOT_INO && strlen(path) < PATH_MAX) {
		json_t *args = json_pack("{s:o}", "ino", count(ino));
		json_t *said = ask(report, ino_node(ino), "node-name", args);

		if (!*path)
			json_object_set_new(file->row, "removed", json_boolean(json_get_bool(said, "removed")));
		ino = prepend_name(said, &path);
		json_decref(said);
		json_decref(args);
	}
	whole = xasprintf("%s%s", ino == ROOT_INO ? "" : "...", path);
	json_object_set_new(file->row, "path", json_bytes(*path ? whole : NULL));
	free(whole);
	free(path);
	return 0;
}

static json_t *busiest_files(struct job_report *report)
{
	struct candidate *files = report->files;
	json_t *rows = json_array();

	choose_finalists(report);
	if (report->nr_files && !control_client_gone(report->call))
		control_ask_all(&report->group, "node-files", report->finalists);
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		add_node_files(report, report->group.replies[n]);
	for (size_t i = 0; i < report->nr_files; i++) {
		files[i].weight = (uint64_t)json_get_int(files[i].row, "weight");
		json_object_del(files[i].row, "weight");
	}
	qsort(files, report->nr_files, sizeof(*files), by_weight);
	fiber_each(MIN(report->nr_files, NR_FILES_SHOWN), NR_FILES_SHOWN, name_file, report);
	for (size_t i = 0; i < report->nr_files; i++) {
		if (i < NR_FILES_SHOWN && files[i].weight)
			json_array_append(rows, files[i].row);
		json_decref(files[i].row);
	}
	json_decref(report->finalists);
	return rows;
}

static int serve_transfer_history(struct control_call *call, json_t *args, json_t *reply)
{
	(void)args;
	if (!node.staging_runs)
		return control_fail(call, -ESHUTDOWN, "it is stopping");
	return json_object_set_new(reply, "transfers", staging_history());
}

static bool all_answer(const struct job_report *report)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (report->group.net.nodes[n].lost)
			return false;
	return true;
}

static int serve_report(struct control_call *call, json_t *args, json_t *reply)
{
	struct job_report report = {
		.call = call,
		.group = control_group_begin(),
		.files = xcalloc((size_t)job.nr_nodes * NR_FILES_SHOWN, sizeof(struct candidate)),
	};
	int err = pass_nodes_on(&report);

	(void)args;
	if (!err) {
		json_t *said = ask(&report, 0, "transfer-history", NULL);

		json_object_update(reply, said);
		json_decref(said);
		json_object_set_new(reply, "mount", json_bytes(job.mount_path));
		json_object_set_new(reply, "files", busiest_files(&report));
		json_object_set_new(reply, "unread", all_answer(&report) ? unread_gather() : json_null());
	}
	free(report.files);
	control_group_end(&report.group);
	return err;
}

void report_init(void)
{
	counters_start();
	unread_init();
	control_serve("report", serve_report);
	control_serve("node-report", serve_node_report);
	control_serve("node-files", serve_node_files);
	control_serve("node-name", serve_node_name);
	control_serve("transfer-history", serve_transfer_history);
}
