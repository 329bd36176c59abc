#include "tools/stagefsd/stand_in.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/control/server.h"
#include "fs/control/startup.h"
#include "fs/fsck/sums.h"
#include "fs/mirror/editions.h"
#include "fs/mirror/second.h"
#include "fs/net/nodes.h"
#include "staging/rescue/evidence.h"
#include "tools/stagefsd/fence.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/helper.h"
#include "tools/stagefsd/node.h"

#define STAND_IN_FOLDER "stand-in"
#define START_WIDTH 64

/* The stand-in's own part */

static int make_folder(const char *partners, struct reason *why)
{
	char *path = xasprintf("%s/" STAND_IN_FOLDER, partners), *data = xasprintf("%s/" DATA_FOLDER, path);
	char *copied = xasprintf("%s/" SECOND_FOLDER "/" DATA_FOLDER, partners);
	const int err =
		(mkdir(copied, 0700) && errno != EEXIST) || mkdir(path, 0700) || symlink(copied, data) ? -errno : 0;

	job.copy_paths[job.nr_disks] = xasprintf("%s/" SECOND_FOLDER, partners);
	folder_add(path);
	free(copied);
	free(data);
	return err ? reason_set(why, err, "cannot make %s: %s", path, strerror(-err)) : 0;
}

int order_stand_in(const json_t *order, json_t *answer, struct reason *why)
{
	const json_t *stores = json_object_get(order, "stores");
	int err = node_learn(order, why);

	(void)answer;
	job.stands_in = node.restarted = true;
	job.mount_path = json_get_bytes(order, "mount");
	if (!err)
		err = node_find_backing(why);
	for (size_t disk = 0; !err && disk < MIN(json_array_size(stores), JOB_MAX_DISKS); disk++) {
		char *partners = json_bytes_dup(json_array_get(stores, disk));

		err = make_folder(partners, why);
		free(partners);
	}
	return err;
}

/* The partner's part */

static struct {
	struct helper helper;
	struct mutex starting;
	struct waitq ended;
} stand_in;

static void clear_up(void)
{
	struct helper helper = stand_in.helper;

	if (helper.pid)
		kill(helper.pid, SIGKILL);
	/* Its number must not be used again once it is reaped. */
	stand_in.helper.pid = -1;
	blocking_begin(BLOCKING_LONG);
	helper_end(&helper);
	folders_remove_inside(STAND_IN_FOLDER);
	blocking_end();
	stand_in.helper.pid = 0;
	waitq_wake_all(&stand_in.ended);
}

static void watch_stand_in(void *arg)
{
	(void)arg;
	fiber_wait_fd(stand_in.helper.fd, POLLIN, NO_DEADLINE);
	clear_up();
}

static void end_running(void)
{
	if (stand_in.helper.pid > 0)
		kill(stand_in.helper.pid, SIGKILL);
	while (stand_in.helper.pid)
		waitq_wait(&stand_in.ended, NO_DEADLINE);
}

void stand_in_end(void)
{
	mutex_lock(&stand_in.starting);
	end_running();
	mutex_unlock(&stand_in.starting);
}

/* Takes over `order`. */
static int ask(json_t *order, json_t *answer, struct reason *why)
{
	int err;

	blocking_begin(BLOCKING_LONG);
	err = helper_ask(&stand_in.helper, order, answer, why);
	blocking_end();
	return err;
}

static json_t *first_order(uint32_t ward)
{
	static const enum job_option partners_own[] = { OPTION_LOG, OPTION_CPUS, OPTION_CAPACITY, OPTION_LAYOUT };
	json_t *options = options_to_json(&node.options), *stores = json_array();

	for (size_t i = 0; i < ARRAY_SIZE(partners_own); i++)
		json_object_del(options, option_name(partners_own[i]));
	json_object_set_new(options, option_name(OPTION_RESUME), json_string(""));
	json_object_set_new(options, option_name(OPTION_COPIES), json_string("2"));
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		json_array_append_new(stores, json_bytes(job.disk_paths[disk]));
	return json_pack("{s:s, s:s, s:i, s:i, s:s, s:o, s:o, s:o, s:o}", "step", "stand-in", "tag", node.tag.text,
			 "node", (int)ward, "nr_nodes", (int)job.nr_nodes, "host", node.host, "batch_id",
			 json_bytes(node.batch_id), "options", options, "stores", stores, "mount",
			 json_bytes(job.mount_path));
}

static int open_stand_in(uint32_t ward, uint32_t epoch, json_t *table, struct reason *why)
{
	json_t *row = json_array_get(table, ward), *answer = json_object();
	const char *address = json_get_word(json_array_get(table, job.self), "address");
	int err;

	blocking_begin(BLOCKING_LONG);
	folders_remove_inside(STAND_IN_FOLDER);
	err = helper_start(&stand_in.helper, why);
	blocking_end();
	if (!err)
		err = ask(first_order(ward), NULL, why);
	if (!err)
		err = ask(json_pack("{s:s, s:I, s:o, s:s}", "step", "open", "epoch", (json_int_t)epoch, "job_id",
				    json_hex(job.id, sizeof(job.id)), "address", address),
			  answer, why);
	json_object_update_new(row, json_pack("{s:s, s:I, s:I, s:b, s:b}", "address", address, "port",
					      (json_int_t)json_get_int(answer, "port"), "restarted_ns",
					      (json_int_t)MAX(realtime_ns(), json_get_int(row, "restarted_ns") + 1),
					      "starts", true, "stands_in", true));
	json_decref(answer);
	return err;
}

/* From here on the node's own database is out of date, and whoever resumes the job must be able to tell. */
static int outdate_names(uint32_t ward, uint32_t epoch, struct reason *why)
{
	int err;

	if (job.nodes[ward].epoch >= epoch || !node_is_lost(ward))
		return reason_set(why, -EBUSY, "it is just being restarted");
	err = fence_raise(ward, (struct least_epochs){ .names = epoch });
	return err ? reason_set(why, err, "cannot write to the store %s: %s", job.store_path, strerror(-err)) : 0;
}

static int launch(uint32_t ward, int64_t vacant_ns, struct reason *why)
{
	const uint32_t epoch = job.nodes[ward].epoch + 1;
	json_t *table = table_write();
	int err = open_stand_in(ward, epoch, table, why);

	crash_point("stand-in-opened");
	if (!err)
		err = outdate_names(ward, epoch, why);
	crash_point("stand-in-recorded");
	if (!err)
		err = ask(json_pack("{s:s, s:I, s:o, s:O, s:o, s:i, s:o}", "step", "join", "vacant_ns",
				    (json_int_t)vacant_ns, "secret", json_hex(job.secret, sizeof(job.secret)), "table",
				    table, "resume_command", json_bytes(node.resume_command), "contact", (int)job.self,
				    "lineage", json_deep_copy(fence_lineage())),
			  NULL, why);
	if (!err)
		err = ask(json_pack("{s:s}", "step", "commit"), NULL, why);
	json_decref(table);
	if (err)
		clear_up();
	else
		fiber_spawn(watch_stand_in, NULL);
	return err;
}

static int serve_evidence(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *evidence = NULL;
	int fd;

	(void)call, (void)args;
	blocking_begin(BLOCKING_LONG);
	fd = job.stands_in ? -1 : open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd >= 0) {
		evidence = evidence_read(fd);
		close(fd);
	}
	blocking_end();
	json_object_set_new(reply, "evidence", evidence);
	return 0;
}

struct hearing {
	uint32_t nodes[MAX_WITNESSES + 1];
	json_t *all;
};

static int hear(void *arg, size_t i)
{
	const struct hearing *hearing = arg;
	json_t *reply = NULL;

	control_ask(hearing->nodes[i], "evidence", NULL, &reply, NULL);
	json_array_append(hearing->all, json_object_get(reply, "evidence"));
	json_decref(reply);
	return 0;
}

static int check_copy(uint32_t ward, struct reason *why)
{
	struct hearing hearing = { { job.self }, json_array() };
	const size_t count = 1 + witnesses_of(ward, job.nr_nodes, hearing.nodes + 1);
	const char *doubt;
	json_t *sum;

	fiber_each(count, count, hear, &hearing);
	sum = evidence_sum(hearing.all);
	doubt = evidence_against_copy(sum, ward, job.nr_nodes);
	json_decref(sum);
	return doubt ? reason_set(why, -ESTALE, "its second copy %s", doubt) : 0;
}

/* The copy is judged first so as to give up no node in vain, and again when that can no longer go on without it. */
static int replace_ward(uint32_t ward, struct reason *why)
{
	const int64_t vacant_ns = node_dead_for_ns(ward);
	int err = check_copy(ward, why);

	if (err)
		return err;
	end_running();
	fence_out(ward);
	err = check_copy(ward, why);
	return err ? err : launch(ward, vacant_ns, why);
}

static int serve_start_here(struct control_call *call, json_t *args, json_t *reply)
{
	const uint32_t ward = ward_of(job.self, job.nr_nodes);
	struct reason why;
	int err = 0;

	(void)args;
	if (!job_is_mirrored() || job.stands_in)
		return control_fail(call, -EHOSTDOWN, "its partner, which kept its second copy, is lost too");
	mutex_lock(&stand_in.starting);
	if (!node.committed || node.stopping)
		err = reason_set(&why, -EBUSY, "its partner is just %s", node.stopping ? "stopping" : "starting");
	else if (!fence_node_answers(ward) && !(err = replace_ward(ward, &why)))
		log_info("standing in for node %u (%s)", ward, job.nodes[ward].host);
	mutex_unlock(&stand_in.starting);
	json_object_set_new(reply, "stands_in", json_boolean(table_has_stand_in(ward)));
	return err ? control_fail(call, err, "%s", why.text) : 0;
}

/* The part of the node that a command asks */

struct search {
	struct control_group group;
	bool has_started;
	json_t *refusals;
};

static int ask_partner(void *arg, size_t n)
{
	struct search *search = arg;
	json_t *reply = NULL;
	struct reason why;

	if (!search->group.net.nodes[n].lost)
		return 0;
	if (control_ask(partner_of((uint32_t)n, job.nr_nodes), "stand-in-here", NULL, &reply, &why) != 0) {
		char *line = xasprintf("no second copy can take the place of node %zu (%s): %s", n, job.nodes[n].host,
				       why.text);

		log_warning("%s", line);
		json_array_append_new(search->refusals, json_bytes(line));
		free(line);
	}
	search->has_started |= json_get_bool(reply, "stands_in");
	json_decref(reply);
	return 0;
}

static bool start_all(json_t *refusals)
{
	struct search search = { .refusals = refusals };

	if (!job_is_mirrored() || node.stopping)
		return false;
	search.group = control_group_begin();
	control_ask_all(&search.group, "hello", NULL);
	if (search.group.nr_lost)
		fiber_each(job.nr_nodes, START_WIDTH, ask_partner, &search);
	control_group_end(&search.group);
	return search.has_started;
}

bool stand_ins_start(void)
{
	return start_all(NULL);
}

static int serve_start_all(struct control_call *call, json_t *args, json_t *reply)
{
	(void)call, (void)args;
	json_object_set_new(reply, "refusals", json_array());
	return json_object_set_new(reply, "started", json_boolean(start_all(json_object_get(reply, "refusals"))));
}

void stand_in_init(void)
{
	/* After a daemon that was killed. */
	if (job_is_mirrored() && node.resumed && !job.stands_in)
		folders_remove_inside(STAND_IN_FOLDER);
	control_serve("evidence", serve_evidence);
	control_serve("stand-in", serve_start_all);
	control_serve("stand-in-here", serve_start_here);
}
