/* Tries the targets of `stagectl run` before the command runs. It leaves nothing behind, not even a directory. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/control/jobs.h"
#include "staging/common/manifest.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"
#include "tools/stagectl/transfer/lint.h"

/* A full disk or quota may show only at the write, the flush or the close. */
static int write_trial(const char *directory)
{
	static const char block[4096] = { 1 };
	char *path = xasprintf("%s/.stagefs-try-XXXXXX", directory);
	int fd = mkostemp(path, O_CLOEXEC), err = fd < 0 ? -errno : 0;

	if (fd >= 0) {
		errno = ENOSPC; /* for a short write */
		if (write(fd, block, sizeof(block)) != sizeof(block) || (fsync(fd) != 0 && errno != EINVAL))
			err = -errno;
		if (close(fd) != 0 && !err)
			err = -errno;
		unlink(path);
	}
	free(path);
	return err;
}

/* The directory that will be written to first: `path` itself, or the nearest above it. The caller frees it. */
static char *first_directory(const char *path, bool must_be_directory, int *err)
{
	char *directory = xstrdup(path);
	struct stat info;

	for (;; must_be_directory = true) {
		char *above;

		*err = stat(directory, &info) ? -errno : 0;
		if (!*err && !S_ISDIR(info.st_mode))
			*err = must_be_directory ? -ENOTDIR : -ENOENT;
		if (*err != -ENOENT || !directory[1])
			return directory;
		above = path_parent(directory);
		free(directory);
		directory = above;
	}
}

static int try_target(const char *target, bool must_be_directory)
{
	/* A manifest's lines mostly share their directory. */
	static char *last_tried;
	int err;
	char *directory = first_directory(target, must_be_directory, &err);

	if (!err && (!last_tried || strcmp(directory, last_tried) != 0))
		err = write_trial(directory);
	free(last_tried);
	last_tried = directory;
	return err ? failure("cannot stage out to %s: %s: %s", target, directory, strerror(-err)) : 0;
}

static bool is_directory(const char *path)
{
	struct resolved_path resolved;
	struct reason why;
	struct stat info;
	bool is = resolve_path(path, &resolved, &why) == 0 && resolved_stat(&resolved, &info) == 0 &&
		  S_ISDIR(info.st_mode);

	resolved_free(&resolved);
	return is;
}

static int try_one(const struct run_plan *plan, const char *source, const char *target, enum direction direction,
		   bool into, unsigned int line)
{
	struct pair_list list = { 0 };
	struct job_handle *ours = NULL;
	struct reason why;
	int status = 0;

	if (pairs_add(&list, source, target, direction, into, line, &why) || job_find(plan->mount, &ours, &why))
		status = failure("%s", why.text);
	else if (list.job != ours)
		status = failure("%s is not in this run's mount, %s", source, plan->mount);
	else if (list.has_out)
		status = try_target(list.pairs[0].target, is_directory(source));
	pairs_clear(&list);
	return status;
}

/* One that is missing may yet be written by the command. */
static int try_manifest(const struct run_plan *plan, const char *path)
{
	struct manifest *manifest = xcalloc(1, sizeof(*manifest));
	struct reason why;
	int status = 0, got;

	manifest->file = path_open_stream(path, false);
	if (!manifest->file)
		warning("the targets in %s cannot be tried yet: %s", path, path_strerror(-errno));
	while (manifest->file && !status && (got = manifest_next(manifest, &why)))
		status = got < 0 ? failure("%s: line %u: %s", path, manifest->line, why.text)
				 : try_one(plan, manifest->names[0], manifest->names[1], DIRECTION_EITHER, false,
					   manifest->line);
	if (manifest->file)
		fclose(manifest->file);
	free(manifest);
	return status;
}

static int try_pair(const struct run_plan *plan, const struct run_pair *pair)
{
	const struct word_list *paths = &pair->paths;
	struct stat info;
	int status = 0;

	/* A pipe can be read only once. */
	if (pair->manifest)
		return stat(pair->manifest, &info) == 0 && !S_ISREG(info.st_mode) ? 0
										  : try_manifest(plan, pair->manifest);
	for (size_t i = 0; !status && i + 1 < paths->count; i++)
		status = try_one(plan, paths->words[i], paths->words[paths->count - 1], DIRECTION_OUT,
				 pair->args.given[OPT_INTO] || paths->count > 2, 0);
	return status;
}

/* The report is written in place, so its directory must exist, unless an --out is about to make it. */
static int try_report(const char *path)
{
	struct resolved_path resolved = { 0 };
	struct reason why;
	char *directory = NULL;
	int err, status = 0;

	if (lint_path(path, NULL, false, &why) || resolve_path(path, &resolved, &why))
		return failure("%s", why.text);
	if (resolved.job) {
		status = failure("the report %s would be removed with the mount; put it elsewhere", path);
	} else if (is_directory(path)) {
		status = failure("the report %s is a directory; name a file", path);
	} else if (access(path, W_OK) != 0) {
		err = errno == ENOENT ? 0 : -errno;
		if (!err)
			directory = first_directory(resolved.path, false, &err);
		if (err || (err = write_trial(directory)))
			status = failure("cannot write the report %s: %s", path, strerror(-err));
	}
	free(directory);
	resolved_free(&resolved);
	return status;
}

/* Many runs leave nothing unsaved, so this is no reason to refuse one. */
static void try_unsaved(const struct run_plan *plan)
{
	char *parent = unsaved_parent(plan);
	int err;
	char *directory = first_directory(parent, true, &err);

	if (err || faccessat(AT_FDCWD, directory, W_OK | X_OK, AT_EACCESS) != 0)
		warning("files that no --out takes cannot be saved in %s: %s; they would stay in the stores", parent,
			strerror(err ? -err : errno));
	free(directory);
	free(parent);
}

int run_try(const struct run_plan *plan)
{
	int status = plan->report ? try_report(plan->report) : 0;

	for (size_t i = 0; i < plan->nr_pairs; i++)
		if (plan->pairs[i].direction == DIRECTION_OUT)
			status |= try_pair(plan, &plan->pairs[i]);
	if (!status && !plan->discard && !plan->backed)
		try_unsaved(plan);
	return status;
}
