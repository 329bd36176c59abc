/* `stagectl report`: gathers the nodes' counters, and prints or saves what tools/stagectl/report makes of them. */
#include "tools/stagectl/report/report.h"

#include <string.h>
#include <strings.h>

#include "fs/base/paths.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/report/model.h"

enum {
	REPORT_JSON,
	REPORT_HTML,
};

typedef void report_printer(FILE *stream, const json_t *report);

static bool as_json;
static const char *page_path;

static int take_option(size_t index, const char *value)
{
	if (index == REPORT_JSON)
		as_json = true;
	else if (!*value)
		return usage_error("--html needs a file's name");
	else
		page_path = value;
	return 0;
}

static void take_node(void *rows, json_t *row)
{
	json_array_append(rows, row);
}

/* Returns NULL once it has said why. */
static json_t *gather(struct job_handle *handle)
{
	json_t *rows = json_array(), *reply, *report = NULL;
	struct reason why;

	if (job_stream(handle, "report", NULL, take_node, rows, &reply, &why) != 0) {
		failure("no report: %s", why.text);
	} else {
		report = report_build(rows, reply);
		json_decref(reply);
	}
	json_decref(rows);
	return report;
}

static int save(const char *path, report_printer *print, const json_t *report)
{
	FILE *file = path_open_stream(path, true);
	bool failed;

	if (!file)
		return failure("cannot write the report to %s: %s", path, path_strerror(-errno));
	print(file, report);
	failed = ferror(file);
	failed |= fclose(file) != 0;
	return failed ? failure("cannot write the report to %s: %s", path, strerror(errno)) : EXIT_DONE;
}

int report_keep(struct job_handle *handle, const char *path)
{
	const char *dot = strrchr(path, '.'), *ending = dot ? dot : "";
	json_t *report = gather(handle);
	report_printer *print = report_print_text;
	int status;

	if (!strcasecmp(ending, ".html") || !strcasecmp(ending, ".htm"))
		print = report_print_page;
	else if (!strcasecmp(ending, ".json"))
		print = json_print;
	status = report ? save(path, print, report) : EXIT_FAILED;
	json_decref(report);
	return status;
}

static int run_report(int argc, char **argv)
{
	struct job_handle *handle;
	int status = EXIT_DONE;
	json_t *report, *node;
	struct reason why;
	size_t n;

	if (argc > 1)
		return usage_error("'report' takes one mount, not also '%s'", argv[1]);
	if (job_find(argv[0], &handle, &why) != 0)
		return failure("%s", why.text);
	report = gather(handle);
	if (!report)
		return EXIT_FAILED;
	/* The file first: a reader of the output who leaves early, as head does, ends this process. */
	if (page_path)
		status = save(page_path, report_print_page, report);
	(as_json ? json_print : report_print_text)(stdout, report);
	json_array_foreach(json_object_get(report, "nodes"), n, node)
		if (!node_is_up(node)) {
			status = failure("node %zu (%s) is down, so the report lacks its share", n,
					 json_get_word(node, "host"));
			break;
		}
	json_decref(report);
	return status;
}

static const struct command_option options[] = {
	[REPORT_JSON] = { "json", NULL, "print one JSON object" },
	[REPORT_HTML] = { "html", "FILE", "also write a self-contained page, with a timeline for each node" },
	{ 0 },
};

const struct command report_command = {
	.name = "report",
	.operands = "[MOUNT] [--json] [--html FILE]",
	.summary = "Show what the job's I/O has been, and what would make it faster.",
	.details = "The counts are those since 'stagectl up', and end with 'stagectl down'. Reads and writes that\n"
		   "bypass the daemons (passthrough, 'stagectl exec') are not among them; the report says when there\n"
		   "are such. The exit status is 1 if a node is missing from it. MOUNT may be left out if you have\n"
		   "one job on this host.\n",
	.examples = "  stagectl report\n"
		    "  stagectl report /tmp/bb --html io.html\n",
	.options = options,
	.take_option = take_option,
	.run = run_report,
};
