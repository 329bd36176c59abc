/*
 * The node table, and a node's return to a running job.
 *
 * A daemon that replaces a dead one tells every node of itself, and a lost one as soon as it is back. Each reply lists
 * the other newcomers that its sender knows of, so two that were restarted without word of each other still meet.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/cluster/address.h"
#include "fs/control/record.h"
#include "fs/control/server.h"
#include "fs/control/startup.h"
#include "fs/net/nodes.h"
#include "fs/node/node.h"
#include "tools/stagefsd/fence.h"
#include "tools/stagefsd/node.h"

#define TELL_WIDTH 256
/* How long the start waits for silent nodes to hear the news. */
#define TELL_NS (3 * NS_PER_S)

static struct daemon_row {
	struct address address;
	uint16_t port;
	int64_t pid;
	int64_t restarted_ns; /* 0 for the job's first daemon */
	char *former_host;    /* a fiber may still be using it */
	bool starts_too, stands_in, told;
} * rows;

static struct waitq all_told;
static bool tried_all;

static bool take_row(uint32_t n, const json_t *row)
{
	struct job_node *peer = &job.nodes[n];
	struct address address;

	if (address_parse(json_get_word(row, "address"), &address) != 0)
		return false;
	rows[n].address = address;
	rows[n].port = (uint16_t)json_get_int(row, "port");
	rows[n].pid = json_get_int(row, "pid");
	rows[n].restarted_ns = json_get_int(row, "restarted_ns");
	rows[n].stands_in = json_get_bool(row, "stands_in");
	if (!peer->host || strcmp(peer->host, json_get_word(row, "host")) != 0) {
		free(rows[n].former_host);
		rows[n].former_host = peer->host;
		peer->host = xstrdup(json_get_word(row, "host"));
	}
	return true;
}

static json_t *row_json(uint32_t n)
{
	return json_pack("{s:i, s:s, s:s, s:i, s:I, s:I, s:b}", "node", (int)n, "host", job.nodes[n].host, "address",
			 address_text(&rows[n].address).text, "port", rows[n].port, "pid", (json_int_t)rows[n].pid,
			 "restarted_ns", (json_int_t)rows[n].restarted_ns, "stands_in", rows[n].stands_in);
}

bool table_read(const json_t *table)
{
	if (json_array_size(table) != job.nr_nodes)
		return false;
	job.nodes = xcalloc(job.nr_nodes, sizeof(*job.nodes));
	rows = xcalloc(job.nr_nodes, sizeof(*rows));
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		if (!take_row(n, json_array_get(table, n)))
			return false;
		rows[n].starts_too = json_get_bool(json_array_get(table, n), "starts");
		job.nodes[n].address_len = address_to_socket(&rows[n].address, rows[n].port, &job.nodes[n].address);
	}
	return true;
}

int64_t table_pid(uint32_t n)
{
	return rows[n].pid;
}

bool table_has_stand_in(uint32_t n)
{
	return rows[n].stands_in;
}

json_t *table_write(void)
{
	json_t *table = json_array();

	for (uint32_t n = 0; n < job.nr_nodes; n++)
		json_array_append_new(table, row_json(n));
	return table;
}

/* A node's report on itself is always taken; one from a third node only if it is newer than ours. */
static void hear_of(const json_t *row, bool first_hand)
{
	const uint64_t n = (uint64_t)json_get_int(row, "node");
	struct sockaddr_storage socket;
	socklen_t len;

	if (n >= job.nr_nodes || n == job.self ||
	    (!first_hand && json_get_int(row, "restarted_ns") <= rows[n].restarted_ns) || !take_row((uint32_t)n, row))
		return;
	len = address_to_socket(&rows[n].address, rows[n].port, &socket);
	node_set_address((uint32_t)n, &socket, len);
	if (!rows[n].stands_in)
		log_info("node %u was restarted, on %s", (unsigned int)n, job.nodes[n].host);
}

static int serve_returned(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *newcomers = json_array();

	(void)call;
	hear_of(args, true);
	/* After a rebuild it names another host. */
	if (json_is_string(json_object_get(args, "resume_command"))) {
		free(node.resume_command);
		node.resume_command = json_get_bytes(args, "resume_command");
	}
	fence_learn(json_object_get(args, "lineage"));
	json_object_set_new(reply, "lineage", json_deep_copy(fence_lineage()));
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (rows[n].restarted_ns)
			json_array_append_new(newcomers, row_json(n));
	return json_object_set_new(reply, "newcomers", newcomers);
}

static int tell(void *arg, size_t n)
{
	json_t *own, *reply = NULL, *row;
	size_t i;

	(void)arg;
	if (n == job.self || rows[n].told)
		return 0;
	own = row_json(job.self);
	json_object_set_new(own, "lineage", json_deep_copy(fence_lineage()));
	if (node.options.text[OPTION_REBUILD] && !job.stands_in)
		json_object_set_new(own, "resume_command", json_bytes(node.resume_command));
	if (control_ask((uint32_t)n, "returned", own, &reply, NULL) == 0)
		rows[n].told = true;
	json_array_foreach(json_object_get(reply, "newcomers"), i, row)
		hear_of(row, false);
	fence_learn(json_object_get(reply, "lineage"));
	json_decref(reply);
	json_decref(own);
	return 0;
}

static void tell_all(void *arg)
{
	fiber_each(job.nr_nodes, TELL_WIDTH, tell, arg);
	tried_all = true;
	waitq_wake_all(&all_told);
}

static void tell_late(void *arg)
{
	tell(NULL, (size_t)((struct daemon_row *)arg - rows));
}

static void on_return(uint32_t n)
{
	if (!rows[n].told)
		fiber_spawn(tell_late, &rows[n]);
}

bool rejoin_announce(void)
{
	static struct node_hooks hooks = { .returned = on_return };
	const int64_t deadline_ns = awake_ns() + TELL_NS;

	nodes_watch(&hooks);
	fiber_spawn(tell_all, NULL);
	fs_rejoin();
	while (!tried_all && waitq_wait(&all_told, deadline_ns) == 0)
		;
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (rows[n].told && !rows[n].starts_too)
			return true;
	return false;
}

/* All that a dead node needs to come back. */
static int serve_rejoin(struct control_call *call, json_t *args, json_t *reply)
{
	(void)args;
	if (!control_is_local(call))
		return -EPERM;
	if (!node.committed || node.stopping)
		return control_fail(call, -EBUSY, "the job at %s is just %s; try again when that is over",
				    job.mount_path, node.stopping ? "stopping" : "starting");
	json_object_set_new(reply, "lineage", json_deep_copy(fence_lineage()));
	return json_object_update_new(
		reply, json_pack("{s:i, s:o, s:o, s:o, s:o, s:o, s:O}", "node", (int)job.self, "table", table_write(),
				 "secret", json_hex(job.secret, sizeof(job.secret)), "options",
				 options_to_json(&node.options), "batch_id", json_bytes(node.batch_id),
				 "resume_command", json_bytes(node.resume_command), "made", node.made));
}

void rejoin_init(void)
{
	control_serve("rejoin", serve_rejoin);
	control_serve("returned", serve_returned);
}
