/* `stagectl status`: the job's nodes, space, data path and transfers. */
#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "fs/control/jobs.h"
#include "fs/control/startup.h"
#include "tools/stagectl/command.h"

static bool as_json;

static int take_option(size_t index, const char *value)
{
	(void)index;
	(void)value;
	as_json = true;
	return 0;
}

/* A member that may hold a name, fit for a terminal. The caller frees it. */
static char *shown(const json_t *object, const char *key)
{
	char *bytes = json_get_bytes(object, key), *text = printable(bytes ? bytes : "-");

	free(bytes);
	return text;
}

static bool in_state(const json_t *node, const char *state)
{
	return strcmp(json_get_word(node, "state"), state) == 0;
}

static struct size_text size_of(const json_t *object, const char *key)
{
	return in_state(object, "down") ? (struct size_text){ "-" } : size_text((uint64_t)json_get_int(object, key));
}

static int column_width(const json_t *nodes, const char *key)
{
	size_t width = strlen(key), n;
	const json_t *node;

	json_array_foreach(nodes, n, node)
		width = MAX(width, strlen(json_get_word(node, key)));
	return (int)width;
}

static void print_nodes(const json_t *nodes)
{
	int host_width = column_width(nodes, "host"), state_width = column_width(nodes, "state");
	int mount_width = column_width(nodes, "mount");
	const json_t *node;
	size_t n;

	printf("NODE  %-*s  %-*s  %8s  %10s  %10s  %-*s  STORE\n", host_width, "HOST", state_width, "STATE", "PID",
	       "USED", "FREE", mount_width, "MOUNT");
	json_array_foreach(nodes, n, node) {
		char *mount = shown(node, "mount"), *store = shown(node, "store");

		printf("%4zu  %-*s  %-*s  %8lld  %10s  %10s  %-*s  %s\n", n, host_width, json_get_word(node, "host"),
		       state_width, json_get_word(node, "state"), (long long)json_get_int(node, "pid"),
		       size_of(node, "used_bytes").text, size_of(node, "free_bytes").text, mount_width, mount, store);
		free(store);
		free(mount);
	}
}

static bool same_data_path(const json_t *a, const json_t *b)
{
	return json_equal(json_object_get(a, "data_path_reason"), json_object_get(b, "data_path_reason"));
}

/* One line for each run of nodes that have the same to say. */
static void print_data_paths(const json_t *nodes)
{
	size_t count = json_array_size(nodes);

	for (size_t first = 0, end; first < count; first = end) {
		const json_t *node = json_array_get(nodes, first);
		char *reason;

		for (end = first + 1; end < count && same_data_path(node, json_array_get(nodes, end));)
			end++;
		if (!in_state(node, "up"))
			continue;
		if (end - first == count)
			fputs("Data path", stdout);
		else if (end - first == 1)
			printf("Data path on node %zu", first);
		else
			printf("Data path on nodes %zu-%zu", first, end - 1);
		reason = shown(node, "data_path_reason");
		/* The JSON's other value is FUSE's "direct_io", which users would take for O_DIRECT. */
		printf(": %s (%s)\n",
		       strcmp(json_get_word(node, "data_path"), "passthrough") == 0 ? "passthrough"
										    : "through the daemon",
		       reason);
		free(reason);
	}
}

/* Nodes that differ in this could not have started together. */
static void print_transport(const json_t *nodes)
{
	const json_t *node;
	size_t n;

	json_array_foreach(nodes, n, node) {
		const json_t *network = json_object_get(node, "network");
		const char *provider = json_get_word(network, "provider");

		if (!json_is_object(network))
			continue;
		printf("Transport: %s", json_get_word(network, "transport"));
		if (*provider)
			printf(" (libfabric's provider %s)", provider);
		puts(json_get_bool(network, "encrypted") ? ", encrypted"
		     : json_get_bool(network, "trusted") ? ", not encrypted"
							 : "");
		return;
	}
}

static void print_lines(const char *kind, const json_t *lines, int64_t count)
{
	const json_t *line;
	size_t i;

	json_array_foreach(lines, i, line) {
		char *bytes = json_bytes_dup(line), *text = printable(bytes ? bytes : "");

		printf("  %s: %s\n", kind, text);
		free(text);
		free(bytes);
	}
	if (count > (int64_t)json_array_size(lines))
		printf("  and %lld more\n", (long long)count - (long long)json_array_size(lines));
}

static void print_backing(const json_t *backing)
{
	char *path = shown(backing, "path");
	const long long files = json_get_int(backing, "dirty_files");

	if (!json_is_integer(json_object_get(backing, "dirty_bytes")))
		printf("Backing: %s: nothing is written back while node 0 is away\n", path);
	else
		printf("Backing: %s: %s in %lld file%s still to drain, %s written back%s\n", path,
		       size_of(backing, "dirty_bytes").text, files, files == 1 ? "" : "s",
		       size_of(backing, "written_bytes").text,
		       json_get_int(backing, "pending_changes") ? "" : "; it is current");
	print_lines("conflict", json_object_get(backing, "conflicts"), json_get_int(backing, "conflict_count"));
	print_lines("waiting", json_object_get(backing, "waiting"), json_get_int(backing, "waiting_count"));
	print_lines("error", json_object_get(backing, "errors"), json_get_int(backing, "error_count"));
	free(path);
}

static void print_disk_faults(const json_t *nodes)
{
	const json_t *node;
	size_t n;

	json_array_foreach(nodes, n, node) {
		const json_t *disk = json_object_get(node, "disk");
		char *store = shown(disk, "store");

		if (*json_get_word(disk, "error"))
			printf("Failing disk on node %zu: %s: %s%s\n", n, store, json_get_word(disk, "error"),
			       json_get_bool(disk, "names_in_memory") ? "; it makes no new names, and fsync fails"
								      : "");
		if (json_get_int(disk, "flawed_files"))
			printf("Files on node %zu whose flush has failed, or that someone else has changed: %lld\n", n,
			       (long long)json_get_int(disk, "flawed_files"));
		free(store);
	}
}

static void print_second_copies(const json_t *status)
{
	const json_t *node;
	size_t n;

	puts(json_get_bool(status, "protected") ? "Copies: 2; the job is protected against the loss of any one node"
						: "Copies: 2; the job is NOT PROTECTED against the loss of a node");
	json_array_foreach(json_object_get(status, "nodes"), n, node) {
		const json_t *copy = json_object_get(node, "second_copy");
		const char *state = json_get_word(copy, "state");
		const int partner = (int)json_get_int(copy, "partner");

		if (strcmp(state, "catching_up") == 0)
			printf("  node %zu is bringing its second copy on node %d up to date\n", n, partner);
		if (strcmp(state, "behind") == 0)
			printf("  node %zu cannot keep its second copy on node %d: %s%s\n", n, partner,
			       json_get_word(copy, "error"),
			       json_get_bool(copy, "refuses_changes")
				       ? "; no other node can witness that, so changes are refused"
				       : "");
	}
}

static void print_status(const json_t *status, size_t nr_up)
{
	const json_t *nodes = json_object_get(status, "nodes"), *transfers = json_object_get(status, "transfers"),
		     *transfer;
	size_t i;

	print_nodes(nodes);
	printf("\nNodes: %zu of %zu up\n", nr_up, json_array_size(nodes));
	printf("Space: %s used, %s free\n", size_of(status, "used_bytes").text, size_of(status, "free_bytes").text);
	if (json_get_int(status, "copies") > 1)
		print_second_copies(status);
	print_disk_faults(nodes);
	print_data_paths(nodes);
	print_transport(nodes);
	if (json_is_object(json_object_get(status, "backing")))
		print_backing(json_object_get(status, "backing"));
	printf("Transfers:%s\n", json_array_size(transfers) ? "" : " none");
	json_array_foreach(transfers, i, transfer) {
		char *line = shown(transfer, "line");

		printf("  %s\n", line);
		free(line);
	}
}

/* What a daemon would have said, for a job that has none left. */
static json_t *status_of_dead(const json_t *record)
{
	json_t *rows = json_array(), *member;
	size_t n;

	json_array_foreach(json_object_get(record, "nodes"), n, member)
		json_array_append_new(
			rows, down_node_row((uint32_t)n, json_get_word(member, "host"), json_get_int(member, "pid")));
	return json_pack("{s:s, s:i, s:i, s:n, s:b, s:o, s:[]}", "version", STAGEFS_VERSION, "used_bytes", 0,
			 "free_bytes", 0, "copies", "protected", false, "nodes", rows, "transfers");
}

static const char *advice_on(const json_t *node)
{
	const char *cause = json_get_word(node, "cause");

	if (json_get_bool(node, "stand_in"))
		return ": its second copy stands in; the job's 'stagectl up' with --resume --rebuild brings it back";
	if (strcmp(cause, "dead") == 0)
		return ": its daemon has ended; the job's 'stagectl up' with --resume restarts it";
	return *cause ? ": it does not answer, and is taken back when it does" : "";
}

static int run_status(int argc, char **argv)
{
	const json_t *node, *first_bad = NULL;
	struct job_handle *handle;
	size_t n, nr_up = 0;
	struct reason why;
	json_t *status;
	int err;

	if (argc > 1)
		return usage_error("'status' takes one mount, not also '%s'", argv[1]);
	if (job_find(argv[0], &handle, &why) != 0)
		return failure("%s", why.text);
	err = job_request(handle, "status", NULL, &status, &why);
	if (err && !(handle->unreachable && handle->record))
		return failure("%s", why.text);
	if (err)
		status = status_of_dead(handle->record);
	json_array_foreach(json_object_get(status, "nodes"), n, node)
		if (in_state(node, "up"))
			nr_up++;
		else if (!first_bad)
			first_bad = node;
	if (as_json)
		json_print(stdout, status);
	else
		print_status(status, nr_up);
	if (err)
		failure("%s", why.text);
	else if (first_bad)
		err = failure("node %d (%s) is %s%s", (int)json_get_int(first_bad, "node"),
			      json_get_word(first_bad, "host"), json_get_word(first_bad, "state"),
			      advice_on(first_bad));
	json_decref(status);
	return err ? EXIT_FAILED : EXIT_DONE;
}

static const struct command_option options[] = { { "json", NULL, "print one JSON object" }, { 0 } };

const struct command status_command = {
	.name = "status",
	.operands = "[MOUNT] [--json]",
	.summary = "Show the job's nodes, space, data path and transfers.",
	.details = "The exit status is 1 if there is no job, or a node is not up. MOUNT may be left out if you\n"
		   "have one job on this host.\n",
	.examples = "  stagectl status\n"
		    "  stagectl status /tmp/bb --json\n",
	.options = options,
	.take_option = take_option,
	.run = run_status,
};
