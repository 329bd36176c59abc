/* The rounds in which `up` leads daemons through their start (see startup.h): all of a job's, or its dead nodes'. */
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "fs/base/text.h"
#include "fs/cluster/batch.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/proto/timing.h"
#include "staging/rescue/lineage.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/job/plan.h"
#include "tools/stagectl/job/up.h"
#include "tools/stagectl/transfer/unsubmitted.h"

static bool resumes(void)
{
	return up.options.text[OPTION_RESUME] != NULL;
}

static bool is_this_host(const char *host)
{
	size_t short_len = strcspn(up.this_host, ".");

	return strcmp(host, "localhost") == 0 || strcmp(host, up.this_host) == 0 ||
	       (strlen(host) == short_len && strncmp(host, up.this_host, short_len) == 0);
}

static bool needs_launcher(const char *host)
{
	return (up.launcher && (up.options.text[OPTION_LAUNCHER] || batch_launches())) || !is_this_host(host);
}

/* Returns the launcher for the start, which the caller frees; and sets the one for later visits to single nodes. */
static char *choose_launcher(void)
{
	char *whole = NULL;

	if (up.options.text[OPTION_LAUNCHER]) {
		up.launcher = xstrdup(up.options.text[OPTION_LAUNCHER]);
	} else if (up.hosts.count > 1 || (up.hosts.count && (batch_launches() || !is_this_host(up.hosts.names[0])))) {
		up.launcher = batch_host_launcher();
		/* One step for all would fail for a host that is down, and keep the other nodes from restarting. */
		if (batch_launches() && !(resumes() && up_running_job()))
			whole = batch_whole_launcher(&up.hosts, up.hosts_named);
	}
	return whole || !up.launcher ? whole : xstrdup(up.launcher);
}

int up_launch(void)
{
	uint32_t count = up.hosts.count ? up.hosts.count : MAX(up.options.nr_local_nodes, 1);
	char *launcher = choose_launcher();
	const struct launch how = { .launcher = launcher, .program = up.program, .directory = up.directory };
	json_t *hosts = json_array();
	int err;

	spawner_init(&up.spawner, count, options_start_timeout_ns(&up.options), options_fan_out(&up.options));
	/* If the job turns out to run, a host that fails is no reason to leave the other nodes dead. */
	up.spawner.patient = resumes();
	up.starting = xcalloc(count, sizeof(struct spawned_node *));
	for (uint32_t n = 0; n < count; n++) {
		struct spawned_node *member = &up.spawner.members[n];

		member->node = n;
		member->host = up.hosts.count ? up.hosts.names[n] : up.this_host;
		member->launched = needs_launcher(member->host);
		json_array_append_new(hosts, json_string(member->host));
	}
	err = launcher_is_whole(launcher) ? spawner_gather(&up.spawner, &how, hosts) : 0;
	if (!err || (err == -EIO && resumes()))
		err = spawner_launch(&up.spawner, &how);
	if (!err && up.spawner.nr_taken_over)
		warning("nodes could not start others, so this host did; '--fan-out all' skips that attempt");
	json_decref(hosts);
	free(launcher);
	/* The secret comes next: no core dump of this process from here on. A program that it runs is not affected. */
	prctl(PR_SET_DUMPABLE, 0);
	return !err || (err == -EIO && resumes()) ? 0 : SPAWNER_FAILED;
}

/* The host list can be long, and they get the node table anyway. */
json_t *up_daemon_options(void)
{
	json_t *options = options_to_json(&up.options);

	json_object_del(options, option_name(OPTION_HOSTS));
	return options;
}

/* A node that returns has the settings of its job, apart from those that concern it alone. */
json_t *up_job_options(void)
{
	static const enum job_option own[] = { OPTION_LOG,     OPTION_CPUS,   OPTION_CAPACITY, OPTION_NO_PASSTHROUGH,
					       OPTION_NETWORK, OPTION_RESUME, OPTION_REBUILD };
	json_t *typed = up_daemon_options(), *options;

	if (!up.running)
		return typed;
	options = json_copy(json_object_get(up.running, "options"));
	json_object_del(options, option_name(OPTION_REBUILD));
	for (size_t i = 0; i < ARRAY_SIZE(own); i++)
		if (up.options.text[own[i]])
			json_object_set(options, option_name(own[i]), json_object_get(typed, option_name(own[i])));
	json_object_set(options, "stores", json_object_get(typed, "stores"));
	json_object_del(options, option_name(OPTION_LAYOUT));
	json_decref(typed);
	return options;
}

json_t *up_batch_id(void)
{
	return up.running ? json_incref(json_object_get(up.running, "batch_id")) : json_bytes(up.batch_id);
}

int up_choose_new(void)
{
	randombytes_buf(up.job_id, sizeof(up.job_id));
	for (; up.nr_starting < up.spawner.count; up.nr_starting++)
		up.starting[up.nr_starting] = &up.spawner.members[up.nr_starting];
	return 0;
}

/* A node that fails to restart does not hold back the others. */
static int settle_round(int err)
{
	size_t nr_ready = 0;

	for (size_t i = 0; i < up.nr_starting; i++)
		nr_ready += up.starting[i]->state == MEMBER_READY;
	if (!err || err == -EINTR || !up.running || nr_ready == 0)
		return err ? SPAWNER_FAILED : 0;
	nr_ready = 0;
	for (size_t i = 0; i < up.nr_starting; i++) {
		if (up.starting[i]->state == MEMBER_READY) {
			up.starting[nr_ready++] = up.starting[i];
			continue;
		}
		spawner_drop(up.starting[i]);
		json_array_remove(up.nodes, nr_ready);
	}
	up.nr_starting = nr_ready;
	return 0;
}

static int prepare(void)
{
	int err;

	spawner_tell_all(&up.spawner, json_pack("{s:s, s:s, s:i, s:o, s:o, s:b}", "step", "prepare", "tag", up.tag.text,
						"nr_nodes", (int)up.spawner.count, "batch_id", up_batch_id(), "options",
						up_job_options(), "restart", up.running != NULL));
	for (size_t i = 0; i < up.nr_starting; i++) {
		struct spawned_node *member = up.starting[i];
		const json_t *discovery = json_array_get(up.discoveries, (size_t)(member - up.spawner.members));
		const json_t *row = json_object_get(discovery, "row");

		spawner_tell(member, json_pack("{s:i, s:s, s:O?, s:O?}", "node", (int)member->node, "host",
					       member->host, "store_number", json_object_get(row, "store_number"),
					       "kept_path", json_object_get(row, "path")));
	}
	err = spawner_await(&up.spawner);
	for (size_t i = 0; i < up.nr_starting; i++) {
		json_t *answer = up.starting[i]->answer ? json_incref(up.starting[i]->answer) : json_object();

		json_array_extend(up.made, json_object_get(answer, "made"));
		json_object_set_new(answer, "node", json_integer(up.starting[i]->node));
		json_object_set_new(answer, "host", json_string(up.starting[i]->host));
		json_array_append_new(up.nodes, answer);
	}
	return settle_round(err);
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

static json_t *address_in_job(int64_t node)
{
	return json_object_get(json_array_get(json_object_get(up.running, "table"), (size_t)node), "address");
}

/* The job's own, but for the hosts that it has now. */
static char *resume_command_after_rebuild(void)
{
	static struct job_options options;
	json_t *text = up_job_options();
	struct reason why;

	json_object_set_new(text, option_name(OPTION_HOSTS), json_bytes(up.options.text[OPTION_HOSTS]));
	options_from_json(text, &options, &why);
	json_decref(text);
	return options_resume_command(&options, up.batch_id);
}

static int plan_return(void)
{
	int status = 0;
	json_t *node;
	size_t i;

	up.resume_command = up.options.text[OPTION_REBUILD] ? resume_command_after_rebuild()
							    : json_get_bytes(up.running, "resume_command");
	json_array_foreach(up.nodes, i, node)
		if (!status)
			status = plan_return_address(node, address_in_job(json_get_int(node, "node")),
						     address_in_job(json_get_int(up.running, "node")));
	return status;
}

static int plan(void)
{
	int status = plan_check_mounts(up.nodes);

	if (!status && !up.running && up.options.copies > 1)
		status = plan_check_partners(up.nodes, resumes());
	if (status || up.running)
		return status ? status : plan_return();
	if (!resumes())
		plan_warn_of_old_stores(up.nodes, NULL);
	settle_resume_command();
	return plan_addresses(up.nodes);
}

static int open_stores(void)
{
	const json_t *lineage = up_lineage();

	/* They may have to outwait the leases of their last mounts. */
	up.spawner.timeout_ns += resumes() ? LONGEST_LEASE_NS : 0;
	spawner_tell_all(&up.spawner, json_pack("{s:s, s:o, s:I, s:O}", "step", "open", "job_id",
						json_hex(up.job_id, sizeof(up.job_id)), "started_ns",
						(json_int_t)realtime_ns(), "made", up.made));
	for (size_t i = 0; i < up.nr_starting; i++)
		spawner_tell(up.starting[i],
			     json_pack("{s:O, s:I}", "address", json_object_get(json_array_get(up.nodes, i), "address"),
				       "epoch", (json_int_t)lineage_get(lineage, up.starting[i]->node).daemon));
	return settle_round(spawner_await(&up.spawner));
}

static json_t *table;

static void fill_table(void)
{
	table = up.running ? json_copy(json_object_get(up.running, "table")) : json_array();
	for (size_t i = 0; i < up.nr_starting; i++) {
		const struct spawned_node *member = up.starting[i];
		json_t *row = json_pack("{s:s, s:O, s:I, s:I}", "host", member->host, "address",
					json_object_get(json_array_get(up.nodes, i), "address"), "port",
					(json_int_t)json_get_int(member->answer, "port"), "pid",
					(json_int_t)member->daemon_pid);

		if (!up.running) {
			json_array_append_new(table, row);
			continue;
		}
		json_object_set_new(
			row, "restarted_ns",
			json_integer(MAX(realtime_ns(),
					 json_get_int(json_array_get(table, member->node), "restarted_ns") + 1)));
		json_object_set_new(row, "starts", json_true());
		json_array_set_new(table, member->node, row);
	}
}

static json_t *job_secret(void)
{
	uint8_t secret[JOB_SECRET_BYTES];
	json_t *text;

	if (up.running)
		return json_incref(json_object_get(up.running, "secret"));
	randombytes_buf(secret, sizeof(secret));
	text = json_hex(secret, sizeof(secret));
	sodium_memzero(secret, sizeof(secret));
	return text;
}

static int join(void)
{
	fill_table();
	spawner_tell_all(&up.spawner,
			 json_pack("{s:s, s:o, s:O, s:o, s:O?, s:O?}", "step", "join", "secret", job_secret(), "table",
				   table, "resume_command", json_bytes(up.resume_command), "contact",
				   json_object_get(up.running, "node"), "lineage", up_lineage()));
	/* The leases that its last daemon gave have been running out since then. */
	for (size_t i = 0; up.vacated_ns && i < up.nr_starting; i++)
		if (up.vacated_ns[up.starting[i]->node])
			spawner_tell(up.starting[i],
				     json_pack("{s:I}", "vacant_ns",
					       (json_int_t)(monotonic_ns() - up.vacated_ns[up.starting[i]->node])));
	if (settle_round(spawner_await(&up.spawner)) != 0)
		return SPAWNER_FAILED;
	for (size_t i = 0; i < up.nr_starting; i++)
		if (json_get_bool(up.starting[i]->answer, "alone"))
			json_array_append_new(
				json_object_get(json_array_get(up.nodes, i), "warnings"),
				json_string("it reaches none of the running nodes yet; see 'stagectl status'"));
	return 0;
}

/* All but its "nodes", which a daemon makes from its table. */
static json_t *job_record(void)
{
	char *mount = replace_all(up.options.text[OPTION_MOUNT], "{job}", up.batch_id ? up.batch_id : "{job}");
	json_t *record = json_pack(
		"{s:o, s:i, s:o, s:o, s:o, s:I, s:o, s:o, s:o, s:O, s:o, s:I}", "mount", json_bytes(mount), "nr_nodes",
		(int)up.spawner.count, "launcher", json_bytes(up.launcher), "program", json_bytes(up.program),
		"directory", json_bytes(up.directory), "start_timeout_ms",
		(json_int_t)(options_start_timeout_ns(&up.options) / NS_PER_MS), "job_id",
		json_hex(up.job_id, sizeof(up.job_id)), "batch_id", up_batch_id(), "options", up_job_options(), "made",
		up.made, "resume_command", json_bytes(up.resume_command), "fan_out", (json_int_t)up.spawner.fan_out);

	free(mount);
	return record;
}

static json_t *recorded_nodes(void)
{
	const struct job_handle *handle = job_with_tag(&up.tag);
	json_t *nodes = json_array(), *row;
	const json_t *before = handle ? json_object_get(handle->record, "nodes") : NULL;
	size_t n;

	json_array_foreach(table, n, row)
		json_array_append_new(nodes,
				      json_pack("{s:O, s:b, s:I, s:O}", "host", json_object_get(row, "host"),
						"launched", needs_launcher(json_get_word(row, "host")), "launcher_pid",
						(json_int_t)json_get_int(json_array_get(before, n), "launcher_pid"),
						"pid", json_object_get(row, "pid")));
	for (size_t i = 0; i < up.nr_starting; i++)
		json_object_set_new(json_array_get(nodes, up.starting[i]->node), "launcher_pid",
				    json_integer(member_launcher_pid(&up.spawner, up.starting[i])));
	return nodes;
}

static int leave_record(void)
{
	json_t *record = job_record();
	int err;

	if (resumes())
		unsubmitted_inherit(record);
	json_object_set_new(record, "nodes", recorded_nodes());
	if (up.running)
		record_remove(&up.tag);
	err = record_write(&up.tag, record);
	if (err)
		warning("cannot note the job in /tmp: %s; stagectl will find it only on its nodes", strerror(-err));
	json_decref(record);
	return 0;
}

static int commit(void)
{
	spawner_tell_all(&up.spawner, json_pack("{s:s, s:o}", "step", "commit", "record", job_record()));
	return spawner_await(&up.spawner) ? SPAWNER_FAILED : 0;
}

int up_start_nodes(void)
{
	static int (*const steps[])(void) = { prepare, plan, open_stores, join, leave_record, commit };
	int status = 0;

	up.spawner.patient = up.running != NULL;
	for (size_t i = 0; !status && i < ARRAY_SIZE(steps); i++)
		status = steps[i]();
	return status;
}
