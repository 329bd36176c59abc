/* `stagectl up`: launches the daemons and leads them through their start. It succeeds everywhere, or undoes it all. */
#include <limits.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/known.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/job/batch.h"
#include "fs/job/paths.h"
#include "fs/job/text.h"
#include "fs/launch/crew.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/plan.h"

/* What a step returns when the crew knows the cause, which is told once the launchers have had their last word. */
#define CREW_FAILED (-1)

static struct start {
	struct job_options options;
	const char *batch_id;
	char this_host[HOST_NAME_MAX + 1];
	struct host_list hosts; /* empty for a job on this host */
	bool hosts_named;
	char *launcher; /* NULL if every daemon is started directly */
	char *program, *directory;
	char *mount; /* node 0's, as this host spells it */
	struct tag tag;
	uint8_t job_id[JOB_ID_BYTES];
	char *resume_command;
	struct crew crew;
	json_t *nodes; /* what each has said of itself, and what was planned for it */
	json_t *made;  /* the directories that any node has made */
} up;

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
	char *path;
	int err;

	if (!*text)
		return 0;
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
	if (!list && !up.options.nr_local_nodes && up.batch_id && batch_hosts(&up.hosts, &why) != 0)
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

/* It lies beside stagectl, in the build folder and under any prefix. */
static int find_daemon(void)
{
	char self[PATH_MAX] = "", *slash;

	if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0 || !(slash = strrchr(self, '/')))
		return failure("cannot find stagefsd, since /proc/self/exe cannot be read; mount /proc");
	*slash = '\0';
	up.program = xasprintf("%s/stagefsd", self);
	if (access(up.program, X_OK) != 0)
		return failure("cannot run %s: %s; install stagefsd beside stagectl", up.program, strerror(errno));
	up.directory = getcwd(NULL, 0);
	return 0;
}

static bool shares_a_host(const struct known_job *known)
{
	json_t *theirs = json_object(), *member;
	bool shared = false;
	size_t i;

	json_array_foreach(json_object_get(known->record, "nodes"), i, member)
		json_object_set_new(theirs, json_get_word(member, "host"), json_true());
	for (i = 0; i < up.hosts.count; i++)
		shared |= json_object_get(theirs, up.hosts.names[i]) != NULL;
	json_decref(theirs);
	return shared;
}

static bool has_our_mount(struct known_job *known)
{
	return known->record && tag_of_batch(&known->tag, up.batch_id) && job_has_mount(known, up.mount);
}

/* A daemon refuses a mount point that is taken, but its launcher may give it a mount namespace that hides the mount. */
static int refuse_twin(void)
{
	char *typed = pattern_expand(up.options.text[OPTION_MOUNT], 0, up.batch_id);
	int err = path_follow(typed, NULL, &up.mount);

	if (err)
		failure("cannot use --mount %.200s: %s", typed, strerror(-err));
	free(typed);
	if (err)
		return EXIT_FAILED;
	for (struct known_job *known = known_jobs(); known; known = known->next)
		if (has_our_mount(known) && shares_a_host(known) && job_seems_alive(known) && job_connect(known) == 0)
			return failure("node %d (%s): the mount point %s is busy: a running job is already mounted "
				       "there; stop it with 'stagectl down', or choose another --mount",
				       (int)json_get_int(known->about, "node"), json_get_word(known->about, "host"),
				       up.mount);
	return 0;
}

/* Their mount point is ours now, so nothing could name them any more. Their stores stay. */
static void forget_dead_jobs(void)
{
	for (struct known_job *known = known_jobs(); known; known = known->next)
		if (has_our_mount(known) && (up.hosts.count == 0 || shares_a_host(known)) && !job_seems_alive(known))
			record_remove(&known->tag);
}

static bool is_this_host(const char *host)
{
	size_t short_len = strcspn(up.this_host, ".");

	return strcmp(host, "localhost") == 0 || strcmp(host, up.this_host) == 0 ||
	       (strlen(host) == short_len && strncmp(host, up.this_host, short_len) == 0);
}

/* Returns the launcher for the start, which the caller frees; and sets the one for later visits to single nodes. */
static char *choose_launcher(void)
{
	char *whole = NULL;

	if (up.options.text[OPTION_LAUNCHER]) {
		up.launcher = xstrdup(up.options.text[OPTION_LAUNCHER]);
	} else if (up.hosts.count > 1 || (up.hosts.count && (batch_launches() || !is_this_host(up.hosts.names[0])))) {
		up.launcher = batch_host_launcher();
		whole = batch_whole_launcher(&up.hosts, up.hosts_named);
	}
	return whole || !up.launcher ? whole : xstrdup(up.launcher);
}

static int launch(void)
{
	uint32_t count = up.hosts.count ? up.hosts.count : MAX(up.options.nr_local_nodes, 1);
	char *launcher = choose_launcher();
	const struct launch how = { .launcher = launcher, .program = up.program, .directory = up.directory };
	bool launch_own = launcher && (up.options.text[OPTION_LAUNCHER] || batch_launches());
	json_t *hosts = json_array();
	int err;

	crew_init(&up.crew, count, options_start_timeout_ns(&up.options), options_fan_out(&up.options));
	for (uint32_t n = 0; n < count; n++) {
		struct member *member = &up.crew.members[n];

		member->node = n;
		member->host = up.hosts.count ? up.hosts.names[n] : up.this_host;
		member->launched = launch_own || !is_this_host(member->host);
		json_array_append_new(hosts, json_string(member->host));
	}
	err = launcher_is_whole(launcher) ? crew_gather(&up.crew, &how, hosts) : 0;
	if (!err)
		err = crew_launch(&up.crew, &how);
	if (!err && up.crew.nr_taken_over)
		warning("nodes could not start others, so this host did; '--fan-out all' spares that try");
	json_decref(hosts);
	free(launcher);
	return err ? CREW_FAILED : 0;
}

/* The options as daemons get them. The host list can be long, and they get the node table anyway. */
static json_t *daemon_options(void)
{
	json_t *options = options_to_json(&up.options);

	json_object_del(options, option_name(OPTION_HOSTS));
	return options;
}

static int prepare(void)
{
	int err;

	crew_tell_all(&up.crew,
		      json_pack("{s:s, s:s, s:i, s:o, s:o}", "step", "prepare", "tag", up.tag.text, "nr_nodes",
				(int)up.crew.count, "batch_id", json_bytes(up.batch_id), "options", daemon_options()));
	for (uint32_t n = 0; n < up.crew.count; n++)
		crew_tell(&up.crew.members[n],
			  json_pack("{s:i, s:s}", "node", (int)n, "host", up.crew.members[n].host));
	err = crew_await(&up.crew);
	for (uint32_t n = 0; n < up.crew.count; n++) {
		json_t *answer = up.crew.members[n].answer;

		json_array_extend(up.made, json_object_get(answer, "made"));
		json_object_set_new(answer, "host", json_string(up.crew.members[n].host));
		json_array_append(up.nodes, answer);
	}
	return err ? CREW_FAILED : 0;
}

/* The default store comes from the environment, which a later shell may not share. */
static void settle_resume_command(void)
{
	const json_t *first = json_object_get(json_array_get(up.nodes, 0), "store"), *node;
	bool same = true;
	size_t n;

	json_array_foreach(up.nodes, n, node)
		same &= json_equal(json_object_get(node, "store"), first);
	if (same && up.options.nr_stores == 0)
		up.options.stores[up.options.nr_stores++] = json_bytes_dup(first);
	up.resume_command = options_resume_command(&up.options, up.batch_id);
}

static int plan(void)
{
	int status = plan_check_mounts(up.nodes);

	if (!status)
		status = plan_addresses(up.nodes);
	if (!status)
		status = plan_stores(up.nodes, up.options.text[OPTION_RESUME] != NULL, up.job_id);
	if (!status)
		settle_resume_command();
	return status;
}

static int open_stores(void)
{
	json_t *node;
	size_t n;

	crew_tell_all(&up.crew, json_pack("{s:s, s:o, s:I, s:O}", "step", "open", "job_id",
					  json_hex(up.job_id, sizeof(up.job_id)), "started_ns",
					  (json_int_t)realtime_ns(), "made", up.made));
	json_array_foreach(up.nodes, n, node)
		crew_tell(&up.crew.members[n], json_pack("{s:O, s:O?}", "address", json_object_get(node, "address"),
							 "folder", json_object_get(node, "folder")));
	return crew_await(&up.crew) ? CREW_FAILED : 0;
}

static int join(void)
{
	json_t *table = json_array(), *node;
	uint8_t secret[JOB_SECRET_BYTES];
	size_t n;

	json_array_foreach(up.nodes, n, node) {
		const struct member *member = &up.crew.members[n];

		json_array_append_new(table, json_pack("{s:s, s:O, s:I, s:I}", "host", member->host, "address",
						       json_object_get(node, "address"), "port",
						       (json_int_t)json_get_int(member->answer, "port"), "pid",
						       (json_int_t)member->daemon_pid));
	}
	randombytes_buf(secret, sizeof(secret));
	crew_tell_all(&up.crew,
		      json_pack("{s:s, s:o, s:o, s:o}", "step", "join", "secret", json_hex(secret, sizeof(secret)),
				"table", table, "resume_command", json_bytes(up.resume_command)));
	sodium_memzero(secret, sizeof(secret));
	return crew_await(&up.crew) ? CREW_FAILED : 0;
}

static int leave_record(void)
{
	char *mount = replace_all(up.options.text[OPTION_MOUNT], "{job}", up.batch_id ? up.batch_id : "{job}");
	json_t *members = json_array(), *record;
	int err;

	for (size_t n = 0; n < up.crew.count; n++) {
		const struct member *member = &up.crew.members[n];

		json_array_append_new(members, json_pack("{s:s, s:b, s:i, s:I}", "host", member->host, "launched",
							 member->launched, "launcher_pid",
							 (int)member_launcher_pid(&up.crew, member), "pid",
							 (json_int_t)member->daemon_pid));
	}
	record = json_pack("{s:o, s:i, s:o, s:o, s:o, s:o, s:I, s:o, s:o, s:o, s:O, s:o}", "mount", json_bytes(mount),
			   "nr_nodes", (int)up.crew.count, "nodes", members, "launcher", json_bytes(up.launcher),
			   "program", json_bytes(up.program), "directory", json_bytes(up.directory), "start_timeout_ms",
			   (json_int_t)(up.crew.timeout_ns / NS_PER_MS), "job_id",
			   json_hex(up.job_id, sizeof(up.job_id)), "batch_id", json_bytes(up.batch_id), "options",
			   daemon_options(), "made", up.made, "resume_command", json_bytes(up.resume_command));
	json_object_set_new(record, "fan_out", json_integer((json_int_t)up.crew.fan_out));
	err = record_write(&up.tag, record);
	if (err)
		warning("cannot note the job in /tmp: %s; stagectl will find it only on its nodes", strerror(-err));
	json_decref(record);
	free(mount);
	return 0;
}

static int commit(void)
{
	crew_tell_all(&up.crew, json_pack("{s:s}", "step", "commit"));
	return crew_await(&up.crew) ? CREW_FAILED : 0;
}

static void tell_culprit(void)
{
	size_t nr_failed;
	const struct member *culprit = crew_culprit(&up.crew, &nr_failed);
	char *trouble, others[64] = "";

	if (up.crew.interrupted || !culprit) {
		failure("interrupted; the job was not started");
		return;
	}
	if (nr_failed > 1)
		snprintf(others, sizeof(others), " (%zu more node%s failed too)", nr_failed - 1,
			 nr_failed > 2 ? "s" : "");
	trouble = member_trouble(&up.crew, culprit);
	failure("node %u (%s): %s%s", culprit->node, culprit->host, trouble, others);
	free(trouble);
}

static int start_job(void)
{
	static int (*const steps[])(void) = { launch, prepare, plan, open_stores, join, leave_record, commit };
	int status = 0;

	up.tag = tag_new(up.batch_id);
	up.nodes = json_array();
	up.made = json_array();
	for (size_t i = 0; !status && i < ARRAY_SIZE(steps); i++)
		status = steps[i]();
	if (!status) {
		crew_release(&up.crew);
		plan_warn(up.nodes);
		forget_dead_jobs();
		return EXIT_DONE;
	}
	crew_end(&up.crew, json_pack("{s:s, s:O}", "step", "abort", "made", up.made));
	record_remove(&up.tag);
	if (status == CREW_FAILED)
		tell_culprit();
	return EXIT_FAILED;
}

static int run_up(int argc, char **argv)
{
	static int (*const steps[])(void) = { settle_hosts, settle_paths, find_daemon, refuse_twin, start_job };
	struct reason why;
	int status = 0;

	if (argc > 0)
		return usage_error("'up' takes only options, not '%s'", argv[0]);
	if (options_check(&up.options, &why) != 0)
		return usage_error("%s", why.text);
	if (sodium_init() < 0)
		return failure("cannot get random numbers for the job's secret");
	up.batch_id = batch_job_id();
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
		   "the node's number, from 0, and {job} for the batch job's ID.\n",
	.examples = "  stagectl up --mount /tmp/bb\n"
		    "  stagectl up --nodes 4 --mount '/tmp/bb{node}'\n"
		    "  stagectl up --hosts 'n[01-16]' --mount /tmp/bb --store /nvme --network ib0\n",
	.options = options,
	.take_option = take_option,
	.run = run_up,
};
