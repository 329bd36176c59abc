/* `stagectl flush`: waits until the backing directory is current. */
#include <stdlib.h>
#include <string.h>

#include "fs/control/jobs.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"

/* Of paths in one request, which may have to pass from node to node. */
#define REQUEST_BYTES (3 * MIB)

static const char *mount;

static int take_option(size_t index, const char *value)
{
	(void)index;
	mount = value;
	return 0;
}

static void add_if_link(const char *dir, const char *name, const struct job_handle *handle, json_t *paths)
{
	char *typed = xasprintf("%s/%s", dir, name), *inside = NULL;
	struct resolved_path above = { 0 }, resolved = { 0 };
	struct reason why;

	if (!resolve_path(*dir ? dir : "/", &above, &why) && above.job == handle &&
	    !resolve_path(typed, &resolved, &why))
		inside = path_join(above.inside, name);
	if (inside && (resolved.job != handle || strcmp(inside, resolved.inside) != 0))
		json_array_append_new(paths, json_bytes(inside));
	resolved_free(&above);
	resolved_free(&resolved);
	free(inside);
	free(typed);
}

/* The path is to lead to the same place in the backing directory, so the links on its way are flushed too. */
static void add_links(const char *typed, const struct job_handle *handle, json_t *paths)
{
	char *way = xasprintf("%s%s", *typed == '/' ? "" : "./", typed);

	for (char *slash; (slash = strrchr(way, '/'));) {
		*slash = '\0';
		if (slash[1] && strcmp(slash + 1, ".") != 0 && strcmp(slash + 1, "..") != 0)
			add_if_link(way, slash + 1, handle, paths);
	}
	free(way);
}

static int add_path(const char *typed, struct job_handle **handle, json_t *paths)
{
	int status = EXIT_DONE;
	struct resolved_path resolved;
	struct reason why;

	if (resolve_in_job(typed, &resolved, &why) != 0)
		status = failure("%s", why.text);
	else if (*handle && *handle != resolved.job)
		status = failure("%s is in another job's mount; flush one job at a time", typed);
	else
		json_array_append_new(paths, json_bytes(resolved.inside));
	if (status == EXIT_DONE) {
		*handle = resolved.job;
		add_links(typed, *handle, paths);
	}
	resolved_free(&resolved);
	return status;
}

static int report(const json_t *reply)
{
	int status = EXIT_DONE;
	const json_t *item;
	size_t i;

	json_array_foreach(json_object_get(reply, "warnings"), i, item) {
		char *line = json_bytes_dup(item);

		warning("%s", line ? line : "");
		free(line);
	}
	json_array_foreach(json_object_get(reply, "failures"), i, item) {
		char *line = json_bytes_dup(item);

		status = failure("%s", line ? line : "");
		free(line);
	}
	if (status != EXIT_DONE)
		notice("the stores keep what is not written, and it is tried again; remove the cause, then flush "
		       "again");
	return status;
}

/* Those from `*next` on that fit in one request. */
static int flush_some(struct job_handle *handle, const json_t *paths, size_t *next)
{
	json_t *some = json_array(), *reply = NULL;
	struct reason why;
	int status;

	for (size_t bytes = 0; *next < json_array_size(paths) && bytes < REQUEST_BYTES; ++*next) {
		json_array_append(some, json_array_get(paths, *next));
		bytes += json_dumpb(json_array_get(paths, *next), NULL, 0, JSON_ENCODE_ANY | JSON_ENSURE_ASCII) + 2;
	}
	if (job_request(handle, "flush", json_pack("{s:o, s:b}", "paths", some, "stand_in", true), &reply, &why) != 0)
		return failure("%s", why.text);
	status = report(reply);
	json_decref(reply);
	return status;
}

static int run(int argc, char **argv)
{
	struct job_handle *handle = NULL;
	json_t *paths;
	int status = EXIT_DONE;
	struct reason why;

	if ((mount || !argc) && job_find(mount, &handle, &why) != 0)
		return failure("%s", why.text);
	jobs_want_stand_ins = true;
	paths = json_array();
	for (int i = 0; i < argc; i++)
		if (add_path(argv[i], &handle, paths) != EXIT_DONE)
			status = EXIT_FAILED;
	/* The paths that are good are flushed all the same. */
	for (size_t next = 0; next < json_array_size(paths);)
		if (flush_some(handle, paths, &next) != EXIT_DONE)
			status = EXIT_FAILED;
	if (!argc)
		status = flush_some(handle, paths, &(size_t){ 0 });
	json_decref(paths);
	return status;
}

static const struct command_option options[] = {
	{ "mount", "MOUNT", "the job, if no PATH names it and there are several" },
	{ 0 },
};

const struct command flush_command = {
	.name = "flush",
	.operands = "[PATH]... [--mount MOUNT]",
	.summary = "Wait until the backing directory is current.",
	.details =
		"Returns 0 when all that was done to the paths, or to the whole mount, before this call is safely in\n"
		"the directory of 'up --backing'. A file that is still open for writing only gets a warning: it is\n"
		"saved under a temporary name, and gets its own when it is closed.\n",
	.examples = "  stagectl flush\n"
		    "  stagectl flush /tmp/bb/checkpoints\n",
	.options = options,
	.take_option = take_option,
	.run = run,
};
