/*
 * Finds the user's jobs. Three sources tell of one: the mount table, the sockets of this network namespace, and the
 * records on this host.
 */
#include "fs/control/jobs.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/options.h"
#include "fs/control/mounts.h"
#include "fs/control/record.h"

static struct job_handle *jobs;
static struct mount_table mount_table;

struct job_handle *job_with_tag(const struct tag *tag)
{
	struct job_handle *handle = jobs;

	while (handle && !tag_equal(&handle->tag, tag))
		handle = handle->next;
	return handle;
}

static struct job_handle *note_job(const struct tag *tag)
{
	struct job_handle *handle = job_with_tag(tag);

	if (!handle) {
		handle = xcalloc(1, sizeof(*handle));
		*handle = (struct job_handle){ .next = jobs, .tag = *tag };
		jobs = handle;
	}
	return handle;
}

static void note_daemon(const struct daemon_id *id)
{
	struct job_handle *handle = note_job(&id->tag);

	for (size_t i = 0; i < handle->nr_nodes_here; i++)
		if (handle->nodes_here[i] == id->node)
			return;
	handle->nodes_here = xrealloc(handle->nodes_here, (handle->nr_nodes_here + 1) * sizeof(*handle->nodes_here));
	handle->nodes_here[handle->nr_nodes_here++] = id->node;
}

/* Anyone can give a socket such a name, so a socket that is the only sign of its job must be this user's. */
static void note_socket(const struct daemon_id *id)
{
	if (!job_with_tag(&id->tag)) {
		int fd = socket_connect(daemon_name(&id->tag, id->node).text);

		if (fd < 0)
			return;
		close(fd);
	}
	note_daemon(id);
}

static void note_record(const struct tag *tag, json_t *record)
{
	struct job_handle *handle = note_job(tag);

	json_decref(handle->record);
	handle->record = json_incref(record);
}

struct job_handle *jobs_list(void)
{
	static bool gathered;

	if (gathered)
		return jobs;
	gathered = true;
	mount_table = mounts_read();
	for (size_t i = 0; i < mount_table.count; i++) {
		const struct mount_entry *entry = &mount_table.entries[i];
		struct job_handle *handle;

		if (!entry->is_stagefs || entry->daemon.uid != geteuid())
			continue;
		note_daemon(&entry->daemon);
		handle = note_job(&entry->daemon.tag);
		if (!handle->mount_here || strcmp(entry->path, handle->mount_here) < 0)
			handle->mount_here = entry->path;
	}
	records_each(note_record);
	daemons_here(note_socket);
	return jobs;
}

struct job_handle *job_just_started(const struct tag *tag)
{
	struct job_handle *handle = note_job(tag);

	connection_close(&handle->connection);
	handle->unreachable = false;
	records_each(note_record);
	daemons_here(note_socket);
	return handle;
}

bool job_counts(const struct job_handle *handle)
{
	return !batch_job_id() || tag_of_batch(&handle->tag, batch_job_id());
}

char **job_mounts(struct job_handle *handle)
{
	const json_t *source = handle->record;
	char *pattern;
	size_t count;

	if (handle->mounts)
		return handle->mounts;
	if (!source && (handle->about || (!handle->mount_here && job_connect(handle) == 0)))
		source = handle->about;
	pattern = json_get_bytes(source, "mount");
	count = !pattern ? 0 : strstr(pattern, "{node}") ? (size_t)json_get_int(source, "nr_nodes") : 1;
	count = MIN(count, JOB_MAX_NODES);
	handle->mounts = xcalloc(count + 1, sizeof(*handle->mounts));
	for (uint32_t node = 0; node < count; node++) {
		char *typed = pattern_expand(pattern, node, NULL);

		if (path_follow(typed, NULL, &handle->mounts[node]) == 0)
			free(typed);
		else
			handle->mounts[node] = typed;
	}
	free(pattern);
	return handle->mounts;
}

const char *job_label(struct job_handle *handle)
{
	if (handle->mount_here)
		return handle->mount_here;
	return (handle->record || handle->about) && job_mounts(handle)[0] ? handle->mounts[0]
									  : "an unknown mount point";
}

bool job_has_mount(struct job_handle *handle, const char *path)
{
	for (char **mount = job_mounts(handle); *mount; mount++)
		if (strcmp(*mount, path) == 0)
			return true;
	return false;
}

const struct mount_entry *stagefs_mount_of(const char *path)
{
	const struct mount_entry *entry;

	jobs_list();
	entry = mounts_find(&mount_table, path);
	return entry && entry->is_stagefs ? entry : NULL;
}

/* The directory of a job that runs in place, which the caller frees; else NULL. */
static char *place_of(const struct job_handle *handle)
{
	const json_t *options = json_object_get(handle->record, "options");
	char *pattern = json_get_bool(options, "in_place") ? json_get_bytes(options, "backing") : NULL;
	char *batch_id = json_get_bytes(handle->record, "batch_id"), *followed = NULL;
	char *typed = pattern ? pattern_expand(pattern, 0, batch_id) : NULL;

	if (typed)
		path_follow(typed, NULL, &followed);
	free(typed);
	free(batch_id);
	free(pattern);
	return followed;
}

/* The user has named no mount point for such a job. Unless `exact`, the path may lie below its directory. */
static int find_in_place(struct resolved_path *resolved, bool exact, struct reason *why)
{
	int err = 0;

	for (struct job_handle *handle = jobs; handle && !err; handle = handle->next) {
		char *place = job_counts(handle) ? place_of(handle) : NULL;
		const char *rest = place ? path_below(resolved->path, place) : NULL;

		if (rest && !(exact && *rest) && resolved->job) {
			err = reason_set(why, -ENOTUNIQ,
					 "several of your jobs run in %.400s; name the mount of one: %s, %s", place,
					 job_label(resolved->job), job_label(handle));
		} else if (rest && !(exact && *rest)) {
			resolved->job = handle;
			resolved->inside = xstrdup(*rest ? rest : "/");
		}
		free(place);
	}
	return err;
}

int resolve_in_job(const char *typed, struct resolved_path *resolved, struct reason *why)
{
	int err = resolve_path(typed, resolved, why);

	if (!err && !resolved->job)
		err = find_in_place(resolved, false, why);
	if (!err && !resolved->job)
		err = reason_set(why, -ENOENT,
				 "%.800s is not in the mount of a running job; 'stagectl status' shows the mounts",
				 typed);
	if (err)
		resolved_free(resolved);
	return err;
}

static int find_by_mount(const char *mount, struct job_handle **found, struct reason *why)
{
	struct resolved_path resolved;
	int err = resolve_path(mount, &resolved, why);

	if (err)
		return err;
	*found = resolved.job;
	/* A job that no longer answers can still be named, so that `down` may clear up after it. */
	for (struct job_handle *handle = jobs; handle && !*found; handle = handle->next)
		if (job_counts(handle) && handle->record && job_has_mount(handle, resolved.path))
			*found = handle;
	if (!*found) {
		err = find_in_place(&resolved, true, why);
		*found = resolved.job;
	}
	resolved_free(&resolved);
	if (err)
		return err;
	if (!*found)
		return reason_set(why, -ENOENT, "no job of yours has a mount at %s; 'stagectl up' starts one", mount);
	return 0;
}

/* Launchers stay for as long as their daemons do, unless a connection breaks: a hint that costs no launch. */
static bool has_live_launcher(const struct job_handle *handle)
{
	const json_t *member;
	size_t i;

	json_array_foreach(json_object_get(handle->record, "nodes"), i, member) {
		pid_t pid = (pid_t)json_get_int(member, "launcher_pid");

		if (pid > 0 && getsid(pid) == pid)
			return true;
	}
	return false;
}

bool job_seems_alive(struct job_handle *handle)
{
	/* Even one that is slow to answer: passing over it could send `down` to the wrong job. */
	for (size_t i = 0; i < handle->nr_nodes_here; i++)
		if (daemon_lives(daemon_name(&handle->tag, handle->nodes_here[i]).text))
			return true;
	return has_live_launcher(handle) && job_connect(handle) == 0;
}

enum likelihood {
	SEEMS_ALIVE,
	ANSWERS,
	MOUNTED,
	RECORDED,
	NR_LIKELIHOODS,
};

static bool is_candidate(struct job_handle *handle, enum likelihood level)
{
	switch (level) {
	case SEEMS_ALIVE:
		return job_seems_alive(handle);
	case ANSWERS:
		return job_connect(handle) == 0;
	case MOUNTED:
		return handle->mount_here != NULL;
	default:
		return handle->record != NULL;
	}
}

static int find_only(struct job_handle **found, struct reason *why)
{
	char labels[768] = "";
	size_t count = 0;

	/* With nothing to choose from, there is no need to wait for a daemon that is stopped. */
	if (jobs_list() && !jobs->next && job_counts(jobs) && (jobs->mount_here || jobs->record)) {
		*found = jobs;
		return 0;
	}
	for (enum likelihood level = 0; level < NR_LIKELIHOODS && count == 0; level++)
		for (struct job_handle *handle = jobs_list(); handle; handle = handle->next) {
			size_t len = strlen(labels);

			if (!job_counts(handle) || !is_candidate(handle, level))
				continue;
			*found = handle;
			job_mounts(handle);
			snprintf(labels + len, sizeof(labels) - len, "%s%s", count++ ? ", " : "", job_label(handle));
		}
	if (count == 0)
		return reason_set(why, -ENOENT, "%s; 'stagectl up' starts one",
				  batch_job_id() ? "this batch job has no mount on this host"
						 : "you have no job on this host");
	if (count > 1)
		return reason_set(why, -ENOTUNIQ, "you have %zu jobs on this host; name the mount of one: %s", count,
				  labels);
	return 0;
}

int job_find(const char *mount, struct job_handle **found, struct reason *why)
{
	return mount ? find_by_mount(mount, found, why) : find_only(found, why);
}
