/*
 * Finds the job that a path names. A mount in the table always counts. A mount point that is not mounted here counts
 * only while its job answers, so what a killed job left behind captures no path.
 */
#include "fs/control/known.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/job.h"
#include "fs/control/mounts.h"

/* Neither it nor anything above it is a link. Paths tend to come a directory at a time. */
static char *plain;

void jobs_refresh(void)
{
	free(plain);
	plain = NULL;
	for (struct known_job *known = known_jobs(); known; known = known->next) {
		connection_close(&known->connection);
		known->unreachable = false;
	}
}

/* What follows one of the job's mount points in `path`, or NULL. */
static const char *below_any_mount(struct known_job *known, const char *path)
{
	char **mounts = job_mounts(known);

	for (uint32_t node = 0; mounts[node]; node++) {
		const char *rest = path_below(path, mounts[node]);

		if (!rest)
			continue;
		if (mounts[1] && !known->node_named) {
			known->first_node = node;
			known->node_named = true;
		}
		return rest;
	}
	return NULL;
}

struct match {
	struct known_job *job;
	const char *rest;
	bool ambiguous;
};

/* The running job that has `path` in a mount that is not mounted here. One with a node on this host goes first. */
static struct match match_unmounted(const char *path)
{
	struct match match = { 0 };

	for (int pass = 0; pass < 2 && !match.job; pass++)
		for (struct known_job *known = known_jobs(); known; known = known->next) {
			const char *rest;

			if (!job_counts(known) || (known->nr_nodes_here > 0) != (pass == 0))
				continue;
			rest = below_any_mount(known, path);
			if (rest && job_connect(known) == 0)
				match = (struct match){ known, rest, match.job != NULL };
		}
	return match;
}

static char *inside_path(const char *root, const char *rest)
{
	return strcmp(root, "/") == 0 ? xstrdup(*rest ? rest : "/") : xasprintf("%s%s", root, rest);
}

/* The job of a mount, if that is the user's to ask. Its daemon there is asked first. */
static struct known_job *job_of_mount(const struct mount_entry *entry)
{
	struct known_job *known = job_with_tag(&entry->daemon.tag);

	/* A launcher may have changed the user; then the record leads there. */
	if (!known || (entry->daemon.uid != geteuid() && !known->record))
		return NULL;
	if (!known->node_named)
		known->first_node = entry->daemon.node;
	known->node_named = true;
	return known;
}

/* The reply has the file's "mode" and "uid", and a link's "target". NULL if there is no such file, or it cannot be
 * reached. */
static json_t *ask_about(struct known_job *known, const char *inside)
{
	json_t *reply = NULL;
	struct reason why;

	job_request(known, "readlink", json_pack("{s:o}", "path", json_bytes(inside)), &reply, &why);
	return reply;
}

static ssize_t read_link_in_job(struct known_job *known, const char *root, const char *rest, char *target)
{
	char *inside = inside_path(root, rest), *text;
	json_t *reply = *rest ? ask_about(known, inside) : NULL;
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

static int stat_in_job(struct known_job *known, const char *inside, struct stat *info)
{
	json_t *reply = ask_about(known, inside);

	*info = (struct stat){ .st_mode = (mode_t)json_get_int(reply, "mode"),
			       .st_uid = (uid_t)json_get_int(reply, "uid") };
	json_decref(reply);
	errno = ENOENT;
	return info->st_mode ? 0 : -1;
}

static int lstat_anywhere(const char *path, struct stat *info)
{
	const struct mount_entry *entry = stagefs_mount_of(path);
	struct known_job *known = entry ? job_of_mount(entry) : NULL;
	char *inside;
	int result;

	if (!known)
		return lstat(path, info);
	inside = inside_path(entry->root, path_below(path, entry->path));
	result = stat_in_job(known, inside, info);
	free(inside);
	return result;
}

int place_stat(const struct place *place, struct stat *info)
{
	if (!place->job || !stagefs_mount_of(place->path))
		return stat(place->path, info);
	return stat_in_job(place->job, place->inside, info);
}

static int place_in_mount(const struct mount_entry *entry, struct place *place, struct reason *why)
{
	struct known_job *known = job_of_mount(entry);

	if (!known)
		return reason_set(why, -EACCES,
				  "the mount at %s belongs to another user (ID %u); run stagectl as that user",
				  entry->path, entry->daemon.uid);
	place->job = known;
	place->inside = inside_path(entry->root, path_below(place->path, entry->path));
	return 0;
}

static int place_elsewhere(struct place *place, struct reason *why)
{
	struct match match = match_unmounted(place->path);

	if (match.ambiguous)
		return reason_set(why, -ENOTUNIQ,
				  "several of your jobs have a mount at %s; run stagectl on a node of the one you mean",
				  job_label(match.job));
	place->job = match.job;
	place->inside = match.job ? inside_path("/", match.rest) : NULL;
	return 0;
}

int place_find(const char *typed, struct place *place, struct reason *why)
{
	const struct mount_entry *entry;
	int err;

	*place = (struct place){ 0 };
	err = path_follow_with(typed, read_link_anywhere, lstat_anywhere, &place->path);
	if (err)
		return reason_set(why, err, "cannot follow the path '%.800s': %s", typed, path_strerror(err));
	entry = stagefs_mount_of(place->path);
	err = entry ? place_in_mount(entry, place, why) : place_elsewhere(place, why);
	if (err)
		place_free(place);
	return err;
}

bool place_in_mount_here(struct place *place)
{
	const struct mount_entry *entry = stagefs_mount_of(place->path);
	struct reason unused;

	return entry && !place_in_mount(entry, place, &unused);
}

bool place_in_unreachable(struct place *place)
{
	for (struct known_job *known = known_jobs(); known && !place->job; known = known->next) {
		const char *rest = known->unreachable && job_counts(known) ? below_any_mount(known, place->path) : NULL;

		if (rest) {
			place->job = known;
			place->inside = inside_path("/", rest);
		}
	}
	return place->job != NULL;
}

void place_free(struct place *place)
{
	free(place->path);
	free(place->inside);
	*place = (struct place){ 0 };
}
