/* The last step before `down`: saves what no --out took, since a node's disk is often wiped when the batch job ends. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/options.h"
#include "fs/control/medium.h"
#include "staging/common/manifest.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

static char *beside(const char *target)
{
	char *path = NULL, *parent = path_follow(target, no_link, &path) ? NULL : path_parent(path);

	free(path);
	return parent;
}

/* A pipe can be read only once, and a line may be a stage-in. */
static char *beside_manifest(const char *path)
{
	struct manifest *manifest = xcalloc(1, sizeof(*manifest));
	char *parent = NULL;
	struct reason why;
	struct stat info;

	if (stat(path, &info) == 0 && S_ISREG(info.st_mode))
		manifest->file = path_open_stream(path, false);
	while (manifest->file && !parent && manifest_next(manifest, &why) > 0) {
		struct pair_list list = { 0 };

		if (!pairs_add(&list, manifest->names[0], manifest->names[1], DIRECTION_OUT, false, 0, &why))
			parent = beside(manifest->names[1]);
		pairs_clear(&list);
	}
	if (manifest->file)
		fclose(manifest->file);
	free(manifest);
	return parent;
}

char *unsaved_parent(const struct run_plan *plan)
{
	char *parent = NULL;

	for (const struct run_pair *pair = plan->pairs; !parent && pair < plan->pairs + plan->nr_pairs; pair++)
		if (pair->direction == DIRECTION_OUT)
			parent = pair->manifest ? beside_manifest(pair->manifest)
						: beside(pair->paths.words[pair->paths.count - 1]);
	return parent ? parent : xstrdup(".");
}

/* The files' own modes may rely on a target that is closed to others, so this is closed too. NULL if it fails. */
static char *make_private(const char *parent)
{
	struct resolved_path resolved;
	struct reason why;
	char *path = NULL;
	int status = 0;

	if (resolve_path(parent, &resolved, &why) != 0) {
		failure("%s", why.text);
		return NULL;
	}
	if (resolved.job)
		status = failure("%s is in a StageFS mount", resolved.path);
	else
		make_directories(resolved.path, true);
	while (!status) {
		char *name = xasprintf("stagefs-unsaved-%08x", (unsigned int)realtime_ns());

		path = path_join(resolved.path, name);
		free(name);
		if (mkdir(path, S_IRWXU) == 0)
			break;
		if (errno != EEXIST)
			status = failure("cannot make %s: %s", path, strerror(errno));
		free(path);
		path = NULL;
	}
	resolved_free(&resolved);
	return path;
}

static int flush_directory(const char *path)
{
	const int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	const bool failed = fd >= 0 && fsync(fd) != 0 && errno != EINVAL;
	const int status = failed ? failure("cannot flush %s: %s", path, strerror(errno)) : 0;

	if (fd >= 0)
		close(fd);
	return status;
}

static int save(char *mount, const char *parent)
{
	char *target = make_private(parent);
	int status = EXIT_FAILED;

	if (target) {
		warning("no --out took them, so they go to %s", target);
		if (batch_job_id() && medium_of(target).kind != MEDIUM_NETWORK)
			warning("that is this node's own disk, which many sites erase when the batch job ends");
		status = stage_out_unsaved(mount, target);
		if (!status || rmdir(target) != 0)
			status |= flush_directory(target) | flush_directory(parent);
	}
	if (status)
		failure("not all that no --out took could be saved");
	free(target);
	return status;
}

static int run_step(int argc, char **argv)
{
	struct job_handle *handle;
	struct reason why;
	json_t *unsaved;
	int status = 0;

	if (argc != 2)
		return usage_error("this is a step of 'stagectl run'");
	if (job_find(argv[0], &handle, &why) || job_request(handle, "unsaved", NULL, &unsaved, &why))
		return failure("cannot look for unsaved files: %s", why.text);
	if (json_get_int(unsaved, "count")) {
		down_tell_unsaved(unsaved, argv[0], "warning: ");
		status = save(argv[0], argv[1]);
	}
	json_decref(unsaved);
	return status;
}

const struct command save_unsaved_step = {
	.name = "run", .operands = "", .summary = "", .examples = "", .run = run_step
};
