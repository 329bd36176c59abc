/* `stagectl up`: launches the daemons and leads them through their start. It succeeds everywhere, or undoes it all. */
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/batch.h"
#include "fs/control/jobs.h"
#include "fs/control/record.h"
#include "staging/common/filter.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/plan.h"
#include "tools/stagectl/job/up.h"
#include "tools/stagectl/transfer/lint.h"

struct start up;

static int take_option(size_t index, const char *value)
{
	struct reason why;

	return option_set(&up.options, (enum job_option)index, value, &why) ? usage_error("%s", why.text) : 0;
}

static void replace_option(enum job_option option, char *text)
{
	free(up.options.text[option]);
	up.options.text[option] = text;
}

/* Daemons do not share our working directory. */
static int settle_path(enum job_option option, char **text)
{
	struct reason why;
	char *path;
	int err;

	if (!*text)
		return 0;
	if (lint_path(*text, NULL, false, &why))
		return failure("--%s %s", option_name(option), why.text);
	if (strstr(*text, "{job}") && !up.batch_id)
		return failure("--%s has {job}, but this is no batch job: SLURM_JOB_ID and the like are not set",
			       option_name(option));
	err = path_absolute(*text, &path);
	if (err)
		return failure("cannot use --%s %.200s: %s", option_name(option), *text, strerror(-err));
	free(*text);
	*text = path;
	return 0;
}

static int settle_paths(void)
{
	int status = settle_path(OPTION_MOUNT, &up.options.text[OPTION_MOUNT]);

	for (uint32_t disk = 0; !status && disk < up.options.nr_stores; disk++)
		status = settle_path(OPTION_STORE, &up.options.stores[disk]);
	if (!status)
		status = settle_path(OPTION_BACKING, &up.options.text[OPTION_BACKING]);
	return status ? status : settle_path(OPTION_LOG, &up.options.text[OPTION_LOG]);
}

static int settle_hosts(void)
{
	const char *list = up.options.text[OPTION_HOSTS];
	struct reason why;

	gethostname(up.this_host, sizeof(up.this_host) - 1);
	for (char *at = up.this_host; *at; at++)
		if (*at <= ' ' || *at > '~' || *at == '/')
			*at = '_';
	if (!list && !up.options.nr_local_nodes && (up.batch_id || batch_is_flux()) &&
	    batch_hosts(&up.hosts, &up.launch_node, &why) != 0)
		return failure("%s", why.text);
	if (list && *list != '@' && hosts_parse(list, &up.hosts, &why) != 0)
		return usage_error("bad --hosts: %s", why.text);
	if (list && *list == '@' && hosts_read_file(list + 1, &up.hosts, &why) != 0)
		return failure("%s", why.text);
	up.hosts_named = list != NULL;
	/* When the job is resumed, the file or the batch job may be gone, or different. */
	if (up.hosts.count && (!list || *list == '@'))
		replace_option(OPTION_HOSTS, hosts_join(&up.hosts));
	return 0;
}

static int check_copies(void)
{
	if (up.options.copies > MAX(MAX(up.hosts.count, up.options.nr_local_nodes), 1))
		return usage_error(
			"--copies 2 keeps the second copy on another node, and this job has only one; give it "
			"more, or leave --copies out");
	return 0;
}

static int find_daemon(void)
{
	up.program = daemon_path();
	if (!up.program)
		return EXIT_FAILED;
	if (access(up.program, X_OK) != 0)
		return failure("cannot run %s: %s; install stagefsd beside stagectl", up.program, strerror(errno));
	up.directory = getcwd(NULL, 0);
	return 0;
}

static bool shares_a_host(const struct job_handle *handle)
{
	json_t *theirs = json_object(), *member;
	bool shared = false;
	size_t i;

	json_array_foreach(json_object_get(handle->record, "nodes"), i, member)
		json_object_set_new(theirs, json_get_word(member, "host"), json_true());
	for (i = 0; i < up.hosts.count; i++)
		shared |= json_object_get(theirs, up.hosts.names[i]) != NULL;
	json_decref(theirs);
	return shared;
}

static bool has_our_mount(struct job_handle *handle)
{
	return handle->record && tag_of_batch(&handle->tag, up.batch_id) && job_has_mount(handle, up.mount);
}

static int settle_mount(void)
{
	char *typed = pattern_expand(up.options.text[OPTION_MOUNT], 0, up.batch_id);
	int err = path_follow(typed, read_link_outside, &up.mount);

	if (err)
		failure("cannot use --mount %.200s: %s", typed, path_strerror(err));
	free(typed);
	return err ? EXIT_FAILED : 0;
}

struct job_handle *up_running_job(void)
{
	for (struct job_handle *handle = jobs_list(); handle; handle = handle->next)
		if (has_our_mount(handle) && shares_a_host(handle) && job_seems_alive(handle))
			return handle;
	return NULL;
}

int up_refuse_running(const json_t *about)
{
	char *typed = pattern_expand(up.options.text[OPTION_MOUNT], (uint32_t)json_get_int(about, "node"), up.batch_id);

	failure("node %d (%s): the mount point %s is busy: a running job is already mounted there; stop it with "
		"'stagectl down', or choose another --mount",
		(int)json_get_int(about, "node"), json_get_word(about, "host"), typed);
	free(typed);
	return EXIT_FAILED;
}

/* A daemon refuses a mount point that is taken, but its launcher may give it a mount namespace that hides the mount. */
int up_refuse_second_job(void)
{
	struct job_handle *twin = up_running_job();

	return twin && job_connect(twin) == 0 ? up_refuse_running(twin->about) : 0;
}

/* Their mount point is ours now, so nothing could name them any more. Their stores stay. */
static void forget_dead_jobs(void)
{
	for (struct job_handle *handle = jobs_list(); handle; handle = handle->next)
		if (has_our_mount(handle) && (up.hosts.count == 0 || shares_a_host(handle)) &&
		    !tag_equal(&handle->tag, &up.tag) && !job_seems_alive(handle))
			record_remove(&handle->tag);
}

static void report_worst_failure(void)
{
	size_t nr_failed;
	const struct spawned_node *worst = spawner_worst_failure(&up.spawner, &nr_failed);
	char *problem, others[64] = "";

	if (up.spawner.interrupted || !worst) {
		failure("interrupted; %s", up.running ? "no node was restarted" : "the job was not started");
		return;
	}
	if (nr_failed > 1)
		snprintf(others, sizeof(others), " (%zu more node%s failed too)", nr_failed - 1,
			 nr_failed > 2 ? "s" : "");
	problem = member_failure(&up.spawner, worst);
	failure("node %u (%s): %s%s", worst->node, worst->host, problem, others);
	free(problem);
}

static int try_to_start(void)
{
	const bool resume = up.options.text[OPTION_RESUME] != NULL;
	int status = resume ? 0 : up_refuse_second_job();

	if (status)
		return status;
	up.tag = tag_new(up.batch_id);
	up.nodes = json_array();
	up.made = json_array();
	status = up_launch();
	if (!status)
		status = resume ? up_choose_stores() : up_choose_new();
	if (!status)
		status = up_start_nodes();
	if (!status) {
		spawner_release(&up.spawner);
		plan_warn(up.nodes);
		forget_dead_jobs();
		status = up.running ? up_tell_restart(true) : EXIT_DONE;
		return !status && up.options.text[OPTION_REBUILD] && up_lineage() ? up_await_protection() : status;
	}
	spawner_end(&up.spawner, json_pack("{s:s, s:O}", "step", "abort", "made", up.made));
	if (!up.running)
		record_remove(&up.tag);
	if (status == SPAWNER_FAILED)
		report_worst_failure();
	else if (status == NONE_TO_RESTART)
		up_tell_restart(false);
	return status == LACKS_LAUNCH_NODE ? status : EXIT_FAILED;
}

static int start_job(void)
{
	const int status = try_to_start();
	struct reason why;
	char *list;

	if (status != LACKS_LAUNCH_NODE)
		return status;
	spawner_free(&up.spawner);
	hosts_free(&up.hosts);
	list = xasprintf("%s,%s", up.launch_node, up.options.text[OPTION_HOSTS]);
	replace_option(OPTION_HOSTS, list);
	free(up.launch_node);
	up.launch_node = NULL;
	return hosts_parse(list, &up.hosts, &why) ? failure("%s", why.text) : try_to_start();
}

static int check_excludes(void)
{
	struct reason why;

	if (up.options.nr_excludes > FILTER_MOST_RULES)
		return usage_error("--exclude can be given at most %d times", FILTER_MOST_RULES);
	for (size_t i = 0; i < up.options.nr_excludes; i++)
		if (lint_pattern(up.options.excludes[i], up.options.text[OPTION_MOUNT], &why))
			return usage_error("%s", why.text);
	return 0;
}

static int tell_of_backing(void)
{
	char *path = up.options.text[OPTION_BACKING] ? pattern_expand(up.options.text[OPTION_BACKING], 0, up.batch_id)
						     : NULL;

	if (path && !up.options.in_place)
		notice("the mount is a cache of %s: what is changed or removed on the mount is changed or removed "
		       "there",
		       path);
	free(path);
	return 0;
}

static int run_up(int argc, char **argv)
{
	static int (*const steps[])(void) = { check_excludes, settle_hosts, check_copies, settle_paths,
					      find_daemon,    settle_mount, start_job,	  tell_of_backing };
	struct reason why;
	int status = 0;

	if (argc > 0)
		return usage_error("'up' takes only options, not '%s'", argv[0]);
	if (options_check(&up.options, &why) != 0)
		return usage_error("%s", why.text);
	if (sodium_init() < 0)
		return failure("cannot get random numbers for the job's secret");
	up.batch_id = batch_job_id();
	up.options.batch_directory = batch_directory();
	up.options.fatal_memory_bytes = batch_fatal_memory_bytes();
	up.options.for_run = getenv(FOR_RUN_VARIABLE) != NULL;
	up.options.in_place = getenv(IN_PLACE_VARIABLE) != NULL;
	for (size_t i = 0; !status && i < ARRAY_SIZE(steps); i++)
		status = steps[i]();
	return status;
}

#define HELP_ROW(id, name, value, again, help) { name, value, help },
static const struct command_option options[] = { JOB_OPTIONS(HELP_ROW){ 0 } };

const struct command up_command = {
	.name = "up",
	.operands = "--mount DIR [OPTION]...",
	.summary = "Start a daemon on every node, and mount the job's file system.",
	.details = "It returns when every mount works, or undoes everything. Without --nodes or --hosts, the\n"
		   "nodes are the batch job's, or else this host alone. In a directory's name, {node} stands for\n"
		   "the node's number, from 0, and {job} for the batch job's ID. On a job that runs, the same words\n"
		   "with --resume restart its dead nodes.\n",
	.examples = "  stagectl up --mount /tmp/bb\n"
		    "  stagectl up --nodes 4 --mount '/tmp/bb{node}'\n"
		    "  stagectl up --hosts 'n[01-16]' --mount /tmp/bb --store /nvme --network ib0\n",
	.options = options,
	.take_option = take_option,
	.run = run_up,
};
