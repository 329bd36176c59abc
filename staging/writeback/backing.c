/* The hooks and commands, on every node. All that they do is the flusher's. */
#include "staging/writeback/backing.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/client/vfs.h"
#include "fs/control/server.h"
#include "fs/net/nodes.h"
#include "staging/writeback/backing_io.h"
#include "staging/writeback/content.h"
#include "staging/writeback/flusher.h"
#include "staging/writeback/import.h"
#include "staging/writeback/oplog.h"
#include "staging/writeback/pass.h"
#include "staging/writeback/watch.h"
#include "staging/writeback/writer_hold.h"

#define MOST_FLUSHES 4
#define POLL_NS (200 * NS_PER_MS)

static struct filter filter;
static struct backing_hooks hooks;

/* The flusher's readiness: its journal must be settled before any path is used. */
static struct {
	bool ready;
	struct waitq queue;
} start;

static int await_start(void)
{
	const int64_t deadline_ns = awake_ns() + job.timeout_ns;

	while (!start.ready)
		if (waitq_wait(&start.queue, deadline_ns))
			return -EIO;
	return 0;
}

static int import(uint64_t dir, const char *name)
{
	return await_start() ? -EIO : import_names(dir, name);
}

static void note_entry(uint64_t dir, const char *name)
{
	changelog_note_entry(dir, name);
	import_overtaken(dir, name);
}

static int hurry(uint64_t *sweeps)
{
	struct number_rep rep;

	if (rpc_ask(FLUSHER, OP_WB_HURRY, NULL, &rep))
		return -ENOSPC;
	*sweeps = rep.value;
	return 0;
}

static int serve_hurry(struct rpc *call)
{
	const int err = flusher_hurry();

	((struct number_rep *)call->rep)->value = pace.sweeps;
	return err;
}

static int serve_wake(struct rpc *call)
{
	(void)call;
	flusher_wake();
	return 0;
}

static void tell(const struct flush_request *request, json_t *failures, json_t *warnings)
{
	messages_copy(&request->failures, failures);
	messages_copy(&request->warnings, warnings);
	report_conflicts(warnings);
	report_losses(warnings);
}

static bool is_excluded(const char *path, bool is_dir)
{
	return path[0] && path[1] && !filter_reaches(&filter, path + 1, is_dir);
}

static void warn_of_path(struct message_list *warnings, const char *path)
{
	struct found found;
	const int err = vfs_resolve(path, &found);

	if (err == -ENOENT || err == -ENOTDIR)
		messages_add(warnings, "%s is not on the mount", path + 1);
	else if (!err && is_excluded(path, S_ISDIR(found.attr.mode)))
		messages_add(warnings, "%s is excluded, and is never written back", path + 1);
}

static void free_paths(char **paths)
{
	for (char **path = paths; path && *path; path++)
		free(*path);
	free(paths);
}

/* Ends with NULL. Returns NULL if one is not valid. */
static char **take_paths(const json_t *array)
{
	char **paths = xcalloc(json_array_size(array) + 1, sizeof(char *));

	for (size_t i = 0; i < json_array_size(array); i++) {
		paths[i] = json_bytes_dup(json_array_get(array, i));
		if (!paths[i] || !path_valid(paths[i])) {
			free_paths(paths);
			return NULL;
		}
	}
	return paths;
}

static int flush_here(struct control_call *call, json_t *args, json_t *reply)
{
	const json_t *array = json_object_get(args, "paths");
	char **paths = take_paths(array);
	struct flush_request request = { .audit = json_get_bool(args, "audit") ? AUDIT_WANTED : AUDIT_NONE };
	int err = 0;

	if (!paths)
		return -EINVAL;
	scope_add(&request.scope, paths, json_array_size(array));
	flusher_submit(&request);
	while (!err && !flusher_await(&request, monotonic_ns() + POLL_NS))
		err = control_client_gone(call) ? -EPIPE : 0;
	for (size_t i = 0; paths[i] && !err && !request.failures.count; i++) {
		warn_of_path(&request.warnings, paths[i]);
		pass_yield();
	}
	json_object_set_new(reply, "hung", json_boolean(request.hung));
	json_object_set_new(reply, "failures", json_array());
	json_object_set_new(reply, "warnings", json_array());
	tell(&request, json_object_get(reply, "failures"), json_object_get(reply, "warnings"));
	flusher_withdraw(&request);
	free_paths(paths);
	return err;
}

static int flush_through_flusher(struct control_call *call, json_t *args, json_t *reply)
{
	struct reason why;
	json_t *answer;
	int err;

	if (job.self == FLUSHER)
		return flush_here(call, args, reply);
	err = control_ask(FLUSHER, "flush", args, &answer, &why);
	if (err)
		return control_fail(call, err, "cannot flush through node 0: %s", why.text);
	json_object_update(reply, answer);
	json_decref(answer);
	return 0;
}

static bool start_stand_ins(void)
{
	json_t *reply = NULL;
	const bool started = !control_ask(job.self, "stand-in", NULL, &reply, NULL) && json_get_bool(reply, "started");

	json_decref(reply);
	return started;
}

/* With "stand_in", a node that is lost before or meanwhile is given up, if it has a second copy. */
static int serve_flush(struct control_call *call, json_t *args, json_t *reply)
{
	const bool gives_up = job_is_mirrored() && json_get_bool(args, "stand_in");
	int err, tries = 0;

	if (!job.backing_path)
		return control_fail(call, -EINVAL,
				    "the job has no backing directory; start it with 'up --backing DIR', or use 'out'");
	json_object_del(args, "stand_in");
	if (gives_up)
		start_stand_ins();
	do
		err = flush_through_flusher(call, args, reply);
	while (gives_up && ++tries < MOST_FLUSHES &&
	       (err == -EHOSTDOWN || json_array_size(json_object_get(reply, "failures"))) && start_stand_ins());
	return err;
}

static void on_node_returned(uint32_t node)
{
	if (job.self == FLUSHER)
		flusher_wake();
	else if (node == FLUSHER)
		changelog_wake_again();
}

int backing_start(char *const *excludes, size_t nr_excludes, struct reason *why)
{
	static struct node_hooks node_hooks = { .returned = on_node_returned, .restarted = on_node_returned };
	static const struct rpc_op ops[] = { WRITEBACK_OPS(RPC_OP_ROW) };

	control_serve("flush", serve_flush);
	if (!job.backing_path)
		return 0;
	for (size_t i = 0; i < nr_excludes; i++) {
		const int err = filter_add(&filter, false, excludes[i]);

		if (err)
			return reason_set(why, err, "--exclude '%.200s' %s", excludes[i],
					  err == -E2BIG ? "is too long, or one too many"
							: "is empty, or has an unclosed bracket");
	}
	hooks = (struct backing_hooks){ .import = import,
					.list_if_small = import_if_small,
					.note_entry = note_entry,
					.note_inode = changelog_note_inode,
					.hurry = hurry,

					.holds_up = hold_stops_writer,
					.is_excluded = is_excluded };
	rpc_define(ops, ARRAY_SIZE(ops));
	content_init(&hooks);
	backing_watch_init(&hooks);
	backing_hooks = &hooks;
	changelog_init();
	nodes_watch(&node_hooks);
	if (job.self != FLUSHER)
		return 0;
	rpc_serve(OP_WB_WAKE, serve_wake);
	rpc_serve(OP_WB_HURRY, serve_hurry);
	if (oplog_init() || import_ready_root() || excluded_init(excludes, nr_excludes))
		return reason_set(why, -ENOSPC, "cannot %s the store's database", db_misreads() ? "read" : "write to");
	return 0;
}

int backing_recover(struct reason *why)
{
	int err;

	if (!job.backing_path)
		return 0;
	err = job.self == FLUSHER ? import_root() : backing_find_anchor();
	if (err)
		return reason_set(why, -EIO, "cannot use --backing %.800s: %s", job.backing_path, report_strerror(err));
	if (job.self == FLUSHER) {
		/* If this fails, the passes try again, and say so. */
		oplog_recover();
		start.ready = true;
		waitq_wake_all(&start.queue);
		flusher_start(&filter);
		if (job.incarnation > 1)
			flusher_wake();
	}
	changelog_recover();
	return 0;
}

static int await_request(struct flush_request *request, bool (*abandoned)(void *arg), void *arg)
{
	flusher_submit(request);
	while (!flusher_await(request, monotonic_ns() + POLL_NS))
		if (abandoned && abandoned(arg))
			return -ECANCELED;
	return request->failures.count ? -EIO : 0;
}

int backing_drain(bool (*abandoned)(void *arg), void *arg, json_t *failures, json_t *warnings)
{
	struct flush_request request = { .final = true, .audit = AUDIT_WANTED };
	int err;

	if (!job.backing_path || job.self != FLUSHER)
		return 0;
	err = await_request(&request, abandoned, arg);
	tell(&request, failures, warnings);
	flusher_withdraw(&request);
	return err;
}

int backing_tidy(bool (*abandoned)(void *arg), void *arg, json_t *failures, json_t *warnings)
{
	struct flush_request request = { .final = true, .tidy = true };
	const uint64_t misreads = db_misreads();
	struct backing_dentry hidden = { 0 };
	int err;

	if (!job.backing_path || job.self != FLUSHER)
		return 0;
	if (!index_next_hidden(&hidden) && !modes_are_lent() && db_misreads() == misreads)
		return 0;
	err = await_request(&request, abandoned, arg);
	json_array_clear(warnings);
	tell(&request, failures, warnings);
	flusher_withdraw(&request);
	hidden = (struct backing_dentry){ 0 };
	for (size_t i = 0; i < REPORT_MOST_LINES && index_next_hidden(&hidden); i++) {
		char *path = index_path(hidden.dir, hidden.name.text), *line = xasprintf("%s is left behind", path);

		json_array_append_new(warnings, json_bytes(line));
		free(line);
		free(path);
	}
	return err;
}

void backing_stop(void)
{
	changelog_stop();
	flusher_stop();
}

json_t *backing_status(void)
{
	struct dirty_count total;
	json_t *status, *conflicts;

	if (!job.backing_path || job.self != FLUSHER)
		return NULL;
	total = changelog_count_dirty();
	conflicts = json_array();
	status = json_pack("{s:o, s:I, s:I, s:I, s:I, s:o}", "path", json_bytes(job.backing_path), "dirty_bytes",
			   (json_int_t)total.bytes, "dirty_files", (json_int_t)total.files, "pending_changes",
			   (json_int_t)total.changes, "conflict_count", (json_int_t)report_conflicts(conflicts),
			   "conflicts", conflicts);
	flusher_report(status);
	return status;
}
