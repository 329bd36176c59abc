/* `stagectl where` and `stagectl layout`: the commands that ask about paths in a mount. */
#include <stdlib.h>

#include "fs/base/text.h"
#include "fs/cluster/job.h"
#include "fs/control/client.h"
#include "tools/stagectl/command.h"

static bool as_json;

/* Takes over `args`. Returns the reply; or NULL, having said why. */
static json_t *ask_about(const char *typed, const char *request, json_t *args)
{
	json_t *reply = NULL;
	struct resolved_path resolved;
	struct reason why;

	if (resolve_in_job(typed, &resolved, &why) != 0) {
		failure("%s", why.text);
	} else {
		json_object_set_new(args, "path", json_bytes(resolved.inside));
		if (job_request(resolved.job, request, json_incref(args), &reply, &why) != 0)
			failure("%s: %s", typed, why.text);
	}
	resolved_free(&resolved);
	json_decref(args);
	return reply;
}

static void print_holders(const char *typed, const json_t *nodes)
{
	char *path = printable(typed);
	const json_t *node;
	size_t i;

	printf("%s:%s\n", path, json_array_size(nodes) ? "" : " no data");
	json_array_foreach(nodes, i, node) {
		long long bytes = json_get_int(node, "bytes"), copied = json_get_int(node, "copy_bytes");
		long long second = json_get_int(node, "second_bytes");

		printf("  node %d (%s): %lld bytes (%s)", (int)json_get_int(node, "node"), json_get_word(node, "host"),
		       bytes ? bytes : second, size_text((uint64_t)(bytes ? bytes : second)).text);
		if (!bytes)
			printf(", a second copy");
		else if (copied == bytes)
			printf(", a copy");
		else if (copied)
			printf(", %s of them a copy", size_text((uint64_t)copied).text);
		if (bytes && second)
			printf(", and a second copy of %s more", size_text((uint64_t)second).text);
		putchar('\n');
	}
	free(path);
}

static int take_where_option(size_t index, const char *value)
{
	(void)index;
	(void)value;
	as_json = true;
	return 0;
}

static int run_where(int argc, char **argv)
{
	int status = EXIT_DONE;
	json_t *results;

	if (argc == 0)
		return usage_error("'where' needs a path");
	results = json_array();
	for (int i = 0; i < argc; i++) {
		json_t *reply = ask_about(argv[i], "where", json_object()), *nodes = json_object_get(reply, "nodes");

		if (!reply)
			status = EXIT_FAILED;
		else if (as_json)
			json_array_append_new(results,
					      json_pack("{s:o, s:O}", "path", json_bytes(argv[i]), "nodes", nodes));
		else
			print_holders(argv[i], nodes);
		json_decref(reply);
	}
	if (as_json)
		json_print(stdout, results);
	json_decref(results);
	return status;
}

static const struct command_option where_options[] = { { "json", NULL, "print one JSON array" }, { 0 } };

const struct command where_command = {
	.name = "where",
	.operands = "PATH... [--json]",
	.summary = "Show which nodes hold how many of a file's bytes.",
	.details =
		"Read-only copies are counted, and holes are not. For a directory, it is the sum of all files below.\n",
	.examples = "  stagectl where /tmp/bb/case1/restart.h5\n",
	.options = where_options,
	.take_option = take_where_option,
	.run = run_where,
};

static int run_layout(int argc, char **argv)
{
	enum layout layout;
	json_t *reply;

	if (argc < 1 || argc > 2)
		return usage_error("'layout' takes a path and, to set it, a layout");
	if (argc == 2 && parse_layout(argv[1], &layout) != 0)
		return usage_error("'%s' is no layout: give auto, local or stripe", argv[1]);
	reply = ask_about(argv[0], "layout", json_pack("{s:s}", "layout", argc == 2 ? argv[1] : ""));
	if (!reply)
		return EXIT_FAILED;
	if (argc == 1)
		puts(json_get_word(reply, "layout"));
	json_decref(reply);
	return EXIT_DONE;
}

const struct command layout_command = {
	.name = "layout",
	.operands = "PATH [auto|local|stripe]",
	.summary = "Show or set a directory's layout: the rule for where new data goes.",
	.details = "Files and directories that are made in it afterwards inherit the layout. Nothing is moved.\n"
		   "\n"
		   "  auto    the writer's node; when that is full, the node with most room\n"
		   "  local   the node that made the file; ENOSPC when that is full\n"
		   "  stripe  all nodes in turn, 1 MiB each\n",
	.examples = "  stagectl layout /tmp/bb/checkpoints stripe\n"
		    "  stagectl layout /tmp/bb/checkpoints\n",
	.run = run_layout,
};
