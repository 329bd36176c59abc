/* `stagectl down`: has a daemon stop the job, clears up after nodes that did not answer, and tells what became of it.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/jobs.h"
#include "fs/control/mounts.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/launch/spawner.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/kept.h"
#include "tools/stagectl/run/run.h"
#include "tools/stagectl/transfer/unsubmitted.h"

#define MAX_LINES 10 /* of one kind */
#define MAX_LEADERS 3

enum {
	KEEP,
	KEEP_UNSAVED,
	DISCARD,
	FORCE,
	NR_OPTIONS,
};

static const struct command_option options[] = {
	[KEEP] = { "keep", NULL, "keep the stores, for 'stagectl up --resume'" },
	[KEEP_UNSAVED] = { "keep-unsaved", NULL, "keep them if any file is unsaved, which is the default" },
	[DISCARD] = { "discard", NULL, "remove the stores, with all that is unsaved" },
	[FORCE] = { "force", NULL, "wait for no transfer, detach busy mounts, and end hung daemons" },
	[NR_OPTIONS] = { 0 },
};

static bool given[NR_OPTIONS];
static bool drops_unsaved;

static int take_option(size_t index, const char *value)
{
	(void)value;
	given[index] = true;
	return (given[KEEP] || given[KEEP_UNSAVED]) && given[DISCARD]
		       ? usage_error("give --keep or --discard, not both")
		       : 0;
}

static void on_event(void *arg, json_t *event)
{
	(void)arg;
	if (json_get_bool(event, "waiting") && isatty(STDERR_FILENO))
		notice("waiting for transfers to end");
	if (json_get_bool(event, "draining") && isatty(STDERR_FILENO))
		notice("writing back to the backing directory");
}

/* What a daemon would have replied, for a job that has none left. */
static json_t *outcome_of_dead(const struct job_handle *handle)
{
	json_t *lost = json_array(), *member;
	size_t n;

	json_array_foreach(json_object_get(handle->record, "nodes"), n, member)
		json_array_append_new(lost,
				      json_pack("{s:i, s:s}", "node", (int)n, "host", json_get_word(member, "host")));
	return json_pack("{s:b, s:b, s:o, s:O?}", "dead", true, "kept", !given[DISCARD], "lost", lost, "resume_command",
			 json_object_get(handle->record, "resume_command"));
}

/* Its second copy has taken its place, so its daemon and its host no longer matter. */
static bool was_given_up(const json_t *lost, size_t i)
{
	return json_get_bool(json_array_get(lost, i), "stand_in");
}

static void tell_clearers(struct spawner *spawner, const struct job_handle *handle, const json_t *lost, bool remove)
{
	static const char *const copied[] = { "nr_nodes", "job_id", "batch_id", "options", "made" };
	json_t *order = json_pack("{s:s, s:s, s:b}", "step", "clear", "tag", handle->tag.text, "remove", remove);

	/* A daemon that is cut off may wait for the others while it stops. */
	spawner->timeout_ns += 10 * NS_PER_S + (given[FORCE] ? 0 : 3 * job_timeout_ns(handle));
	for (size_t i = 0; i < ARRAY_SIZE(copied); i++)
		json_object_set(order, copied[i], json_object_get(handle->record, copied[i]));
	spawner_tell_all(spawner, order);
	for (struct spawned_node *member = spawner->members; member < spawner->members + spawner->count; member++)
		if (member->state == MEMBER_ASKED)
			spawner_tell(
				member,
				json_pack("{s:i, s:s, s:b}", "node", (int)member->node, "host", member->host, "force",
					  given[FORCE] || was_given_up(lost, (size_t)(member - spawner->members))));
	spawner_await(spawner);
}

static void launch_clearers(struct spawner *spawner, const json_t *record, const json_t *lost)
{
	char *launcher = json_get_bytes(record, "launcher"), *program = json_get_bytes(record, "program");
	char *directory = json_get_bytes(record, "directory");
	const struct launch launch = { .launcher = launcher,
				       .program = program ? program : "",
				       .directory = directory };
	json_t *hosts = record_hosts(record);

	spawner_init(spawner, json_array_size(lost), json_get_int(record, "start_timeout_ms") * NS_PER_MS,
		     (size_t)json_get_int(record, "fan_out"));
	spawner->patient = true;
	for (size_t i = 0; i < spawner->count; i++) {
		struct spawned_node *member = &spawner->members[i];
		const json_t *noted;

		member->node = (uint32_t)json_get_int(json_array_get(lost, i), "node");
		noted = json_array_get(json_object_get(record, "nodes"), member->node);
		/* It may have been restarted on another host since. */
		member->host = json_get_word(json_array_get(lost, i), "host");
		member->launched =
			json_get_bool(noted, "launched") || strcmp(member->host, json_get_word(noted, "host")) != 0;
	}
	if (launcher_is_whole(launcher))
		spawner_gather(spawner, &launch, hosts);
	if (!spawner->interrupted)
		spawner_launch(spawner, &launch);
	json_decref(hosts);
	free(directory);
	free(program);
	free(launcher);
}

/* Runs stagefsd once more on each lost node. Returns whether all are clear. */
static bool clear_nodes(const struct job_handle *handle, const json_t *lost, bool remove)
{
	size_t nr_failed = 0, nr_told = 0;
	struct spawner spawner;

	launch_clearers(&spawner, handle->record, lost);
	if (!spawner.interrupted)
		tell_clearers(&spawner, handle, lost, remove);
	spawner_end(&spawner, NULL);
	for (size_t i = 0; i < spawner.count && !spawner.interrupted; i++) {
		const struct spawned_node *member = &spawner.members[i];
		char *problem;

		nr_failed += member->state != MEMBER_READY && !was_given_up(lost, i);
		if (member->state == MEMBER_READY || ++nr_told > MAX_LINES)
			continue;
		problem = member_failure(&spawner, member);
		notice("%snode %u (%s): cannot clear up: %s", was_given_up(lost, i) ? "warning: " : "", member->node,
		       member->host, problem);
		free(problem);
	}
	if (spawner.interrupted)
		failure("interrupted; run 'stagectl down' again to clear up");
	spawner_free(&spawner);
	return nr_failed == 0 && !spawner.interrupted;
}

static int clear_up(struct job_handle *handle, const json_t *outcome)
{
	const json_t *lost = json_object_get(outcome, "lost");
	bool remove = !json_get_bool(outcome, "kept"), dead = json_get_bool(outcome, "dead"), cleared = true;
	struct reason why;
	int nr_mounts;

	if (json_array_size(lost) && handle->record)
		cleared = clear_nodes(handle, lost, remove);
	/* Bind mounts too, which no daemon knows of. */
	nr_mounts = mounts_clear_dead(&handle->tag, &why);
	if (nr_mounts < 0)
		return failure("%s", why.text);
	if (dead && !handle->record && nr_mounts == 0)
		return failure("%s", handle->why.text);
	if ((dead || json_array_size(lost)) && !handle->record && remove)
		return failure("the stores of nodes that did not answer are left; on the host that ran 'up', 'stagectl "
			       "down --discard' removes them");
	/* While a node is not clear, the record lets `down` try again; with both options the user has given it up. */
	record_remove(&handle->tag);
	if (!cleared && !(given[FORCE] && given[DISCARD]) && record_write(&handle->tag, handle->record) == 0)
		notice("what is left there stays as it is; 'stagectl down' on this host tries again");
	/* Only the record knows of these stage-outs, and a resumed job must hear of them. */
	else if (!remove && unsubmitted_any(handle))
		record_write(&handle->tag, handle->record);
	return cleared ? EXIT_DONE : EXIT_FAILED;
}

static void tell_lines(const char *before, const json_t *lines)
{
	for (size_t i = 0; i < MIN(json_array_size(lines), MAX_LINES); i++) {
		char *line = json_bytes_dup(json_array_get(lines, i));

		notice("%s%s", before, line ? line : "");
		free(line);
	}
	if (json_array_size(lines) > MAX_LINES)
		notice("and %zu more like these", json_array_size(lines) - MAX_LINES);
}

static void tell_lost(const json_t *outcome)
{
	const json_t *lost = json_object_get(outcome, "lost");

	if (json_get_bool(outcome, "dead")) {
		warning("none of the job's daemons answered");
		return;
	}
	for (size_t i = 0; i < MIN(json_array_size(lost), MAX_LINES); i++)
		warning("node %d (%s) did not answer%s", (int)json_get_int(json_array_get(lost, i), "node"),
			json_get_word(json_array_get(lost, i), "host"),
			was_given_up(lost, i) ? ", so its second copy took its place" : "");
	if (json_array_size(lost) > MAX_LINES)
		warning("nor did %zu more nodes", json_array_size(lost) - MAX_LINES);
}

/* Returns whether the backing directory lacks something. */
static bool tell_drain(const json_t *outcome)
{
	char *backing = json_get_bytes(outcome, "backing");
	const bool undrained = json_get_bool(outcome, "undrained");

	tell_lines("warning: ", json_object_get(outcome, "drain_warnings"));
	tell_lines("", json_object_get(outcome, "drain_failures"));
	if (undrained)
		notice("not everything was written back to %s%s", backing ? backing : "the backing directory",
		       json_get_bool(outcome, "kept") ? "; a resumed job goes on with that"
						      : ", and the rest is now removed");
	free(backing);
	return undrained;
}

void down_tell_unsaved(const json_t *unsaved, const char *mount, const char *before)
{
	const json_t *names = json_object_get(unsaved, "names");
	const long long count = json_get_int(unsaved, "count"), more = count - (long long)json_array_size(names);

	if (json_get_int(unsaved, "unreadable"))
		notice("%sthese were never staged out, or are on nodes that do not answer:", before);
	else if (count)
		notice("%s%lld written file%s never staged out:", before, count, count == 1 ? " was" : "s were");
	for (size_t i = 0; i < json_array_size(names); i++) {
		char *name = json_bytes_dup(json_array_get(names, i));

		notice("  %s%s", mount, name && name[1] ? name : "");
		free(name);
	}
	if (more > 0)
		notice("  and %s%lld more", json_get_int(unsaved, "unreadable") ? "at least " : "", more);
}

static int tell_outcome(const struct job_handle *handle, const json_t *outcome, const char *mount)
{
	const json_t *failed = json_object_get(outcome, "failed_outs"), *errors = json_object_get(outcome, "errors");
	const json_t *unsaved = json_object_get(outcome, "unsaved");
	bool kept = json_get_bool(outcome, "kept"), undrained = tell_drain(outcome);

	tell_lines("", errors);
	tell_lines(kept ? "a stage-out failed: " : "warning: discarded, though a stage-out failed: ", failed);
	down_tell_unsaved(unsaved, mount, kept ? "" : "discarded: ");
	if (kept && !given[KEEP] && json_get_int(unsaved, "count") > json_get_int(unsaved, "unreadable"))
		notice("resume the job, and then save them with 'stagectl out' or drop them with 'stagectl down "
		       "--discard'");
	if (kept)
		kept_tell(handle, outcome);
	return json_array_size(errors) || (kept && (!given[KEEP] || json_array_size(failed) || undrained)) ? EXIT_FAILED
													   : EXIT_DONE;
}

static int stop_job(struct job_handle *handle, json_t **outcome)
{
	struct reason why;
	int err = -EHOSTDOWN;

	/* If the daemon that leads dies or stops, another does the rest. */
	for (int tries = 0; err == -EHOSTDOWN && tries < MAX_LEADERS; tries++) {
		if (job_connect(handle) != 0) {
			*outcome = outcome_of_dead(handle);
			return 0;
		}
		if (!given[FORCE])
			unsubmitted_deliver(handle);
		err = job_stream(handle, "down",
				 json_pack("{s:b, s:b, s:b, s:b}", "keep", given[KEEP] || unsubmitted_any(handle),
					   "drop_unsaved", drops_unsaved, "discard", given[DISCARD], "force",
					   given[FORCE]),
				 on_event, NULL, outcome, &why);
	}
	if (err)
		return failure("%s", why.text);
	job_await_exit(handle);
	return 0;
}

static void add_failed_out(json_t *outcome, const char *line)
{
	if (!json_object_get(outcome, "failed_outs"))
		json_object_set_new(outcome, "failed_outs", json_array());
	json_array_append_new(json_object_get(outcome, "failed_outs"), json_string(line));
}

static int run_down(int argc, char **argv)
{
	struct job_handle *handle;
	struct reason why;
	json_t *outcome;
	char *mount;
	int status;

	if (argc > 1)
		return usage_error("'down' takes one mount, not also '%s'", argv[1]);
	jobs_short_timeout = given[FORCE];
	if (job_find(argv[0], &handle, &why) != 0)
		return failure("%s", why.text);
	if (batch_job_id() && !tag_of_batch(&handle->tag, batch_job_id()))
		return failure("the mount at %s was not started by this batch job (%s); stop it from the job that "
			       "started it, or from outside any",
			       job_label(handle), batch_job_id());
	if (stop_job(handle, &outcome) != 0)
		return EXIT_FAILED;
	if (unsubmitted_any(handle))
		add_failed_out(outcome, "it could not reach the job");
	mount = xstrdup(job_label(handle));
	tell_lost(outcome);
	status = clear_up(handle, outcome);
	status |= tell_outcome(handle, outcome, mount);
	free(mount);
	json_decref(outcome);
	return status;
}

static int run_down_dropping(int argc, char **argv)
{
	drops_unsaved = true;
	return run_down(argc, argv);
}

const struct command drop_unsaved_step = { .name = "down",
					   .operands = "",
					   .summary = "",
					   .examples = "",
					   .options = options,
					   .take_option = take_option,
					   .run = run_down_dropping };

const struct command down_command = {
	.name = "down",
	.operands = "[MOUNT] [--keep|--discard] [--force]",
	.summary = "Wait for transfers, unmount everywhere, and remove the stores.",
	.details = "If a file was never staged out, a stage-out has failed, or a node does not answer,\n"
		   "the stores are kept, the command that resumes them is printed, and the exit status is 1.\n"
		   "With --backing, all is written back first; if that fails, the stores are kept likewise.\n"
		   "A mount with open files is left running. MOUNT may be left out if you have one job here.\n",
	.examples = "  stagectl down\n"
		    "  stagectl down /tmp/bb --keep\n",
	.options = options,
	.take_option = take_option,
	.run = run_down,
};
