/*
 * Finds the job that a path names. A mount in the table always counts. A mount point that is not mounted here counts
 * only while its job answers, so what a killed job left behind captures no path.
 */
#include "fs/control/jobs.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/job.h"
#include "fs/control/mounts.h"

/* Caches one path that has no link in it, since successive paths often share a directory. */
static char *plain;

bool jobs_want_stand_ins;

void jobs_refresh(void)
{
	free(plain);
	plain = NULL;
	for (struct job_handle *handle = jobs_list(); handle; handle = handle->next) {
		connection_close(&handle->connection);
		handle->unreachable = false;
	}
}

/* What follows one of the job's mount points in `path`, or NULL. */
static const char *below_any_mount(struct job_handle *handle, const char *path)
{
	char **mounts = job_mounts(handle);

	for (uint32_t node = 0; mounts[node]; node++) {
		const char *rest = path_below(path, mounts[node]);

		if (!rest)
			continue;
		if (mounts[1] && !handle->node_named) {
			handle->first_node = node;
			handle->node_named = true;
		}
		return rest;
	}
	return NULL;
}

struct match {
	struct job_handle *job;
	const char *rest;
	bool ambiguous;
};

/* The running job that has `path` in a mount that is not mounted here. One with a node on this host goes first. */
static struct match match_unmounted(const char *path)
{
	struct match match = { 0 };

	for (int pass = 0; pass < 2 && !match.job; pass++)
		for (struct job_handle *handle = jobs_list(); handle; handle = handle->next) {
			const char *rest;

			if (!job_counts(handle) || (handle->nr_nodes_here > 0) != (pass == 0))
				continue;
			rest = below_any_mount(handle, path);
			if (rest && job_connect(handle) == 0)
				match = (struct match){ handle, rest, match.job != NULL };
		}
	return match;
}

static char *inside_path(const char *root, const char *rest)
{
	return strcmp(root, "/") == 0 ? xstrdup(*rest ? rest : "/") : xasprintf("%s%s", root, rest);
}

/* The job of a mount, if that is the user's to ask. Its daemon there is asked first. */
static struct job_handle *job_of_mount(const struct mount_entry *entry)
{
	struct job_handle *handle = job_with_tag(&entry->daemon.tag);

	/* A launcher may have changed the user; then the record leads there. */
	if (!handle || (entry->daemon.uid != geteuid() && !handle->record))
		return NULL;
	if (!handle->node_named)
		handle->first_node = entry->daemon.node;
	handle->node_named = true;
	return handle;
}

/* The reply has the file's "mode" and "uid", and a link's "target". NULL if there is no such file, or it cannot be
 * reached. */
static json_t *ask_about(struct job_handle *handle, const char *inside)
{
	json_t *reply = NULL;
	struct reason why;

	job_request(handle, "readlink",
		    json_pack("{s:o, s:b}", "path", json_bytes(inside), "stand_in", jobs_want_stand_ins), &reply, &why);
	return reply;
}

static ssize_t read_link_in_job(struct job_handle *handle, const char *root, const char *rest, char *target)
{
	char *inside = inside_path(root, rest), *text;
	json_t *reply = *rest ? ask_about(handle, inside) : NULL;
	size_t len = 0;

	text = json_get_bytes(reply, "target");
	if (text) {
		len = MIN(strlen(text), PATH_MAX);
		memcpy(target, text, len);
	}
	free(text);
	free(inside);
	json_decref(reply);
	return (ssize_t)len;
}

/* Links in a mount are read by its job: it may not be mounted here, and a stopped daemon's mount would hang. */
static ssize_t read_link_anywhere(const char *path, char *target)
{
	const struct mount_entry *entry = stagefs_mount_of(path);
	struct match match = { 0 };
	ssize_t len;

	if (entry)
		match = (struct match){ job_of_mount(entry), path_below(path, entry->path), false };
	else
		match = match_unmounted(path);
	if (!match.job)
		return readlink(path, target, PATH_MAX);
	if (plain && path_below(plain, path))
		return 0;
	len = read_link_in_job(match.job, entry ? entry->root : "/", match.rest, target);
	if (len == 0) {
		free(plain);
		plain = xstrdup(path);
	}
	return len;
}

static int stat_in_job(struct job_handle *handle, const char *inside, struct stat *info)
{
	json_t *reply = ask_about(handle, inside);

	*info = (struct stat){ .st_mode = (mode_t)json_get_int(reply, "mode"),
			       .st_uid = (uid_t)json_get_int(reply, "uid") };
	json_decref(reply);
	errno = ENOENT;
	return info->st_mode ? 0 : -1;
}

static int lstat_anywhere(const char *path, struct stat *info)
{
	const struct mount_entry *entry = stagefs_mount_of(path);
	struct job_handle *handle = entry ? job_of_mount(entry) : NULL;
	char *inside;
	int result;

	if (!handle)
		return lstat(path, info);
	inside = inside_path(entry->root, path_below(path, entry->path));
	result = stat_in_job(handle, inside, info);
	free(inside);
	return result;
}

int resolved_stat(const struct resolved_path *resolved, struct stat *info)
{
	if (!resolved->job || !stagefs_mount_of(resolved->path))
		return stat(resolved->path, info);
	return stat_in_job(resolved->job, resolved->inside, info);
}

static int resolve_in_mount(const struct mount_entry *entry, struct resolved_path *resolved, struct reason *why)
{
	struct job_handle *handle = job_of_mount(entry);

	if (!handle)
		return reason_set(why, -EACCES,
				  "the mount at %s belongs to another user (ID %u); run stagectl as that user",
				  entry->path, entry->daemon.uid);
	resolved->job = handle;
	resolved->inside = inside_path(entry->root, path_below(resolved->path, entry->path));
	return 0;
}

static int resolve_elsewhere(struct resolved_path *resolved, struct reason *why)
{
	struct match match = match_unmounted(resolved->path);

	if (match.ambiguous)
		return reason_set(why, -ENOTUNIQ,
				  "several of your jobs have a mount at %s; run stagectl on a node of the one you mean",
				  job_label(match.job));
	resolved->job = match.job;
	resolved->inside = match.job ? inside_path("/", match.rest) : NULL;
	return 0;
}

int resolve_path(const char *typed, struct resolved_path *resolved, struct reason *why)
{
	const struct mount_entry *entry;
	int err;

	*resolved = (struct resolved_path){ 0 };
	err = path_follow_with(typed, read_link_anywhere, lstat_anywhere, &resolved->path);
	if (err)
		return reason_set(why, err, "cannot follow the path '%.800s': %s", typed, path_strerror(err));
	entry = stagefs_mount_of(resolved->path);
	err = entry ? resolve_in_mount(entry, resolved, why) : resolve_elsewhere(resolved, why);
	if (err)
		resolved_free(resolved);
	return err;
}

bool resolve_in_local_mount(struct resolved_path *resolved)
{
	const struct mount_entry *entry = stagefs_mount_of(resolved->path);
	struct reason unused;

	return entry && !resolve_in_mount(entry, resolved, &unused);
}

bool resolve_in_unreachable(struct resolved_path *resolved)
{
	for (struct job_handle *handle = jobs_list(); handle && !resolved->job; handle = handle->next) {
		const char *rest =
			handle->unreachable && job_counts(handle) ? below_any_mount(handle, resolved->path) : NULL;

		if (rest) {
			resolved->job = handle;
			resolved->inside = inside_path("/", rest);
		}
	}
	return resolved->job != NULL;
}

void resolved_free(struct resolved_path *resolved)
{
	free(resolved->path);
	free(resolved->inside);
	*resolved = (struct resolved_path){ 0 };
}
