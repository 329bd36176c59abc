/* --backing, as far as it concerns starting and stopping: checking the directory, and the last drain. */
#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/clock.h"
#include "fs/base/paths.h"
#include "fs/control/medium.h"
#include "fs/control/server.h"
#include "staging/common/view.h"
#include "staging/transfer/staging.h"
#include "staging/writeback/backing.h"
#include "staging/writeback/leftovers.h"
#include "tools/stagefsd/node.h"

#define SLICE_NS (250 * NS_PER_MS)
/* `down --force` waits for no data, but gives the flusher a moment to find that nothing is dirty. */
#define HURRIED_NS NS_PER_S

/* What tells this node's directory from one of the same name on another node. */
static struct {
	uint64_t host, dev, ino;
	bool is_local;
} seen;

static struct {
	bool running, abandoned, keep, discard, hurried;
	int result;
	json_t *failures, *warnings;
	struct waitq ended;
} drain;

static int stat_backing(const char *path, struct reason *why)
{
	DIR *dir = opendir(path);
	struct medium medium;
	struct stat st;
	int err = dir && !fstat(dirfd(dir), &st) ? 0 : -errno;

	if (dir)
		closedir(dir);
	if (!dir || err)
		return reason_set(why, err, "cannot use --backing %.800s: %s%s", path, strerror(-err),
				  err == -ENOENT ? "; it must exist, and be the same directory on every node" : "");
	medium = medium_of(path);
	seen.host = view_of_host();
	seen.dev = st.st_dev;
	seen.ino = st.st_ino;
	seen.is_local = medium.kind == MEDIUM_MEMORY || !strncmp(medium.type, "ext", 3) ||
			!strncmp(medium.type, "xfs", 3) || !strncmp(medium.type, "btrfs", 5);
	return 0;
}

int node_find_backing(struct reason *why)
{
	int err;

	if (!node.options.text[OPTION_BACKING])
		return 0;
	err = node_path(OPTION_BACKING, node.options.text[OPTION_BACKING], &job.backing_path, why);
	if (err)
		return err;
	if (path_below(job.backing_path, job.mount_path) || path_below(job.mount_path, job.backing_path))
		return reason_set(why, -EINVAL,
				  "the mount point %.400s and --backing %.400s must not lie within each other",
				  job.mount_path, job.backing_path);
	return stat_backing(job.backing_path, why);
}

static json_t *describe(void)
{
	return json_pack("{s:o, s:I, s:I, s:I}", "path", json_bytes(job.backing_path), "host", (json_int_t)seen.host,
			 "dev", (json_int_t)seen.dev, "ino", (json_int_t)seen.ino);
}

static int serve_seen(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	(void)args;
	return json_object_set_new(reply, "seen", describe());
}

int node_check_backing(struct reason *why)
{
	json_t *reply, *ours, *theirs;
	bool same;

	if (!job.backing_path || job.self == 0)
		return 0;
	/* A node that is restarted while node 0 is away passed this check at its first start. */
	if (control_ask_as_all_do(0, "backing-seen", &reply, why) != 0)
		return node.restarted ? 0 : -EHOSTDOWN;
	ours = describe();
	theirs = json_object_get(reply, "seen");
	if (json_equal(json_object_get(ours, "host"), json_object_get(theirs, "host")))
		same = json_equal(ours, theirs) ||
		       (!seen.is_local && json_get_int(ours, "ino") == json_get_int(theirs, "ino"));
	else
		same = !seen.is_local;
	same &= json_equal(json_object_get(ours, "path"), json_object_get(theirs, "path"));
	json_decref(ours);
	json_decref(reply);
	return same ? 0
		    : reason_set(why, -EINVAL,
				 "--backing %.800s is not the directory that node 0 has there; name one on a file "
				 "system that all nodes share",
				 job.backing_path);
}

static int serve_status(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	(void)args;
	return json_object_set_new(reply, "backing", node.staging_runs ? backing_status() : json_null());
}

json_t *node_backing_status(bool flusher_answers)
{
	json_t *reply, *status = NULL;

	if (!job.backing_path)
		return json_null();
	if (flusher_answers && control_ask(0, "backing-status", NULL, &reply, NULL) == 0) {
		status = json_incref(json_object_get(reply, "backing"));
		json_decref(reply);
	}
	if (json_is_object(status))
		return status;
	json_decref(status);
	return json_pack("{s:o, s:n}", "path", json_bytes(job.backing_path), "dirty_bytes");
}

static bool is_abandoned(void *arg)
{
	(void)arg;
	return drain.abandoned;
}

static bool stores_will_go(void)
{
	json_t *failed = staging_failed_outs();
	const bool safe = drain.result == 0 && json_array_size(failed) == 0 && staging_wait_idle(0) == 0;

	json_decref(failed);
	return drain.discard || (safe && !drain.keep);
}

static void run_drain(void *arg)
{
	drain.result = backing_drain(is_abandoned, arg, drain.failures, drain.warnings);
	if (stores_will_go()) {
		const int err = backing_tidy(is_abandoned, arg, drain.failures, drain.warnings);

		drain.result = drain.result ? drain.result : err;
	}
	if (!drain.abandoned && !drain.hurried)
		leftovers_report(drain.warnings);
	drain.running = false;
	waitq_wake_all(&drain.ended);
}

/* The leader of `down` asks again and again, so that it can tell when its client has gone. */
static int serve_drain(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call;
	if (!drain.failures) {
		if (!node.staging_runs)
			return control_fail(call, -ESHUTDOWN, "it was stopping already");
		drain.failures = json_array();
		drain.warnings = json_array();
		drain.running = true;
		drain.keep = json_get_bool(args, "keep");
		drain.discard = json_get_bool(args, "discard");
		drain.hurried = json_get_bool(args, "hurried");
		fiber_spawn(run_drain, NULL);
	}
	drain.abandoned |= json_get_bool(args, "abandon");
	if (drain.running)
		waitq_wait(&drain.ended, awake_ns() + SLICE_NS);
	json_object_set_new(reply, "running", json_boolean(drain.running && !drain.abandoned));
	json_object_set_new(reply, "drained", json_boolean(!drain.running && drain.result == 0));
	json_object_set(reply, "failures", drain.failures);
	return json_object_set(reply, "warnings", drain.warnings);
}

bool node_drain_job(struct control_call *call, struct control_group *group, const json_t *down, json_t *reply)
{
	const bool hurried = json_get_bool(down, "force"), discard = json_get_bool(down, "discard");
	const bool keep = json_get_bool(down, "keep") || group->nr_lost;
	const int64_t began_ns = awake_ns();
	json_t *args = json_pack("{s:b, s:b, s:b}", "keep", keep, "discard", discard, "hurried", hurried), *said;
	bool told = false;

	do {
		const bool abandon = control_client_gone(call) || (hurried && awake_ns() > began_ns + HURRIED_NS);

		json_object_set_new(args, "abandon", json_boolean(abandon));
		control_ask_one(group, 0, "stop-drain", args);
		said = group->replies[0];
		if (!told && json_get_bool(said, "running"))
			told = control_event(call, json_pack("{s:b}", "draining", true)) == 0;
	} while (json_get_bool(said, "running"));
	json_decref(args);
	json_object_set_new(reply, "backing", json_bytes(job.backing_path));
	json_object_set_new(reply, "undrained", json_boolean(!json_get_bool(said, "drained")));
	json_object_set(reply, "drain_failures", json_object_get(said, "failures"));
	json_object_set(reply, "drain_warnings", json_object_get(said, "warnings"));
	return json_get_bool(said, "drained");
}

int node_start_backing(struct reason *why)
{
	if (job.backing_path) {
		control_serve("backing-seen", serve_seen);
		control_serve("backing-status", serve_status);
		control_serve("stop-drain", serve_drain);
	}
	return backing_start(node.options.excludes, node.options.nr_excludes, why);
}
