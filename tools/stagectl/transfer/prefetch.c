/* `stagectl prefetch`: reads the paths, finds them in the mount, and hands them to this node's daemon in turn. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/base/text.h"
#include "fs/cluster/job.h"
#include "fs/control/jobs.h"
#include "tools/stagectl/command.h"

/* Few paths at first, so that fetching starts at once. */
#define FIRST_BATCH 8
#define LARGEST_BATCH 256
/* While the list is slow to come, the daemon hears from us this often. */
#define CALL_EVERY_MS 250
#define MOST_JOBS 256
#define MOST_KNOWN_DIRS 100000

enum {
	OPT_LIST,
	OPT_WINDOW,
	OPT_JOBS,
	OPT_PATIENCE,
};

static const struct command_option options[] = {
	[OPT_LIST] = { "list", "FILE", "take one path a line from FILE ('-' for standard input), in that order" },
	[OPT_WINDOW] = { "window", "SIZE",
			 "with --list: stay at most SIZE ahead of the reader (a quarter of the room)" },
	[OPT_JOBS] = { "jobs", "N", "fetch up to N files at once (32; 12 with a backing directory)" },
	[OPT_PATIENCE] = { "patience", "TIME", "with --list: give up if the window stays full for this long (10m)" },
	{ 0 },
};

static struct {
	const char *list;
	uint64_t window_bytes, jobs;
	int64_t patience_ns;
	bool has_list_options;
} settings = { .patience_ns = 600 * NS_PER_S };

static struct {
	struct job_handle *job;
	json_t *dirs;  /* for each directory as typed, where it is in the job */
	json_t *paths; /* not sent yet */
	size_t batch;
	int64_t id, unfit_bytes;
	int status;
	bool broken;
} run = { .batch = FIRST_BATCH };

static int take_option(size_t index, const char *value)
{
	settings.has_list_options |= index == OPT_WINDOW || index == OPT_PATIENCE;
	switch (index) {
	case OPT_LIST:
		if (settings.list || !*value)
			return usage_error("--list takes one file, or '-'");
		settings.list = value;
		return 0;
	case OPT_WINDOW:
		if (parse_size(value, &settings.window_bytes) || !settings.window_bytes ||
		    settings.window_bytes > INT64_MAX)
			return usage_error("--window takes a size such as 512M or 20G, not '%s'", value);
		return 0;
	case OPT_JOBS:
		if (parse_count(value, MOST_JOBS, &settings.jobs) || !settings.jobs)
			return usage_error("--jobs takes a number from 1 to %d, not '%s'", MOST_JOBS, value);
		return 0;
	default:
		if (parse_time(value, &settings.patience_ns) || settings.patience_ns <= 0)
			return usage_error("--patience takes a time such as 90s or 10m, not '%s'", value);
		return 0;
	}
}

static void print_notes(void *unused, json_t *event)
{
	const json_t *note;
	size_t i;

	(void)unused;
	json_array_foreach(json_object_get(event, "notes"), i, note) {
		char *name = json_get_bytes(note, "name");

		if (!strcmp(json_get_word(note, "kind"), "warning"))
			warning("%s: %s", name, json_get_word(note, "cause"));
		else
			run.status = failure("cannot prefetch %s: %s", name, json_get_word(note, "cause"));
		free(name);
	}
}

static void send_paths(bool last)
{
	json_t *args, *reply = NULL;
	struct reason why;

	if (!run.job || run.broken)
		return;
	args = json_pack("{s:I, s:o, s:b, s:b, s:I, s:I, s:I}", "id", (json_int_t)run.id, "paths", run.paths, "last",
			 last, "ordered", settings.list != NULL, "window", (json_int_t)settings.window_bytes, "jobs",
			 (json_int_t)settings.jobs, "patience_ns", (json_int_t)settings.patience_ns);
	run.paths = json_array();
	run.batch = MIN(2 * run.batch, LARGEST_BATCH);
	run.broken = job_stream(run.job, "prefetch", args, print_notes, NULL, &reply, &why) != 0;
	if (run.broken)
		run.status = failure("%s", why.text);
	run.id = json_get_int(reply, "id");
	run.unfit_bytes = json_get_int(reply, "unfit_bytes");
	json_decref(reply);
}

/* Any other daemon of the job would answer too, and would fetch to the wrong node. */
static void choose_job(struct job_handle *handle)
{
	run.job = handle;
	if (job_connect(handle) != 0)
		return;
	if (handle->connection.relay.pid)
		run.status =
			failure("this host is not one of the job's nodes; run prefetch where the files will be read");
	else if (handle->node_named && json_get_int(handle->about, "node") != handle->first_node)
		run.status = failure("node %u does not answer; see 'stagectl status'", handle->first_node);
	else
		return;
	run.broken = true;
}

/* Returns the path from the job's root; or NULL, with the reason. */
static char *find_inside(const char *typed, struct reason *why)
{
	struct resolved_path resolved;
	char *inside = NULL;

	if (resolve_path(typed, &resolved, why) != 0)
		return NULL;
	if (resolved.job && !run.job)
		choose_job(resolved.job);
	if (!resolved.job)
		reason_set(why, 0, "it is not in the mount of a running job");
	else if (resolved.job != run.job)
		reason_set(why, 0, "it is in another job's mount than the paths before it");
	else
		inside = xstrdup(resolved.inside);
	resolved_free(&resolved);
	return inside;
}

/* Following a path costs a lookup for each of its names. So only directories are followed here, once each. */
static char *find_by_directory(const char *typed)
{
	const char *slash = strrchr(typed, '/'), *name = slash ? slash + 1 : typed;
	char *dir = xasprintf("%.*s.", (int)(name - typed), typed), *inside = json_get_bytes(run.dirs, dir), *path;
	struct reason why;

	if (!inside && (inside = find_inside(dir, &why))) {
		if (json_object_size(run.dirs) == MOST_KNOWN_DIRS)
			json_object_clear(run.dirs);
		json_object_set_new_nocheck(run.dirs, dir, json_bytes(inside));
	}
	path = inside ? xasprintf("%s/%s", inside, name) : NULL;
	free(inside);
	free(dir);
	return path;
}

static void add_path(const char *typed)
{
	char *path = settings.list ? find_by_directory(typed) : NULL;
	struct reason why;

	if (!path)
		path = find_inside(typed, &why);
	if (path)
		json_array_append_new(run.paths,
				      json_pack("{s:o, s:o}", "path", json_bytes(path), "name", json_bytes(typed)));
	else
		run.status = failure("cannot prefetch %s: %s", typed, why.text);
	free(path);
	if (json_array_size(run.paths) >= run.batch)
		send_paths(false);
}

static void refuse_list(const char *cause)
{
	run.status = failure("cannot read the list %s: %s",
			     strcmp(settings.list, "-") ? settings.list : "on standard input", cause);
}

/* The list's read(). The paths read so far are sent before any wait, since its writer may be waiting for them. */
static ssize_t read_more(void *fd, char *buffer, size_t size)
{
	struct pollfd input = { .fd = *(int *)fd, .events = POLLIN };
	ssize_t got = -1;

	for (int wait_ms = 0; got < 0 && !run.broken; wait_ms = CALL_EVERY_MS) {
		if (poll(&input, 1, wait_ms) <= 0)
			send_paths(false);
		else if ((got = read(input.fd, buffer, size)) < 0 && errno != EINTR && errno != EAGAIN)
			return -1;
	}
	return MAX(got, 0);
}

/* Lines end in LF, CR or both: the empty ones between do no harm. */
static void read_list(int fd)
{
	FILE *list = fopencookie(&fd, "r", (cookie_io_functions_t){ .read = read_more });
	char line[PATH_MAX + 1];
	ssize_t got = -EIO;

	for (size_t n = 0; list && (got = read_text_line(list, true, line, PATH_MAX)) > 0 && !run.broken; n++) {
		const char *path = n ? line : skip_byte_order_mark(line);

		if (path[strspn(path, " \t")])
			add_path(path);
	}
	if (got < 0 && !run.broken)
		refuse_list(got == -EILSEQ  ? "it holds NUL bytes; write one path a line, in UTF-8"
			    : got == -E2BIG ? "a line is longer than the limit of 4096 bytes"
					    : strerror(errno));
	if (list)
		fclose(list);
}

static int run_prefetch(int argc, char **argv)
{
	if (!argc == !settings.list)
		return usage_error("'prefetch' needs either paths or --list FILE");
	if (settings.has_list_options && !settings.list)
		return usage_error("--window and --patience go with --list");
	run.dirs = json_object();
	run.paths = json_array();
	for (int i = 0; i < argc && !run.broken; i++)
		add_path(argv[i]);
	if (settings.list) {
		int fd = strcmp(settings.list, "-") ? path_open(settings.list, O_RDONLY) : STDIN_FILENO;

		if (fd < 0)
			refuse_list(path_strerror(fd));
		else
			read_list(fd);
	}
	send_paths(true);
	if (run.unfit_bytes)
		warning("%s did not fit on this node, and will be read from where it is; --list streams a set of any "
			"size",
			size_text((uint64_t)run.unfit_bytes).text);
	return run.status;
}

const struct command prefetch_command = {
	.name = "prefetch",
	.operands = "PATH... | --list FILE",
	.summary = "Bring files to this node ahead of their use.",
	.details =
		"Files come from other nodes, as read-only copies, or from the backing directory. A directory stands\n"
		"for all files below it.\n"
		"\n"
		"With --list it stays a window ahead of whatever reads those files on this node, so the list may be\n"
		"larger than the disk. Run it beside the reader; it ends when the last file is here.\n",
	.examples = "  stagectl prefetch /tmp/bb/mesh.h5 /tmp/bb/tables\n"
		    "  stagectl prefetch --list epoch1.txt &\n",
	.options = options,
	.take_option = take_option,
	.run = run_prefetch,
};
