/*
 * Finds the user's jobs, and the one that a path names. Three sources tell of a job: the mount table, the sockets of
 * this network namespace, and the records that `up` left here. A mount in the table always counts. A mount point that
 * is not mounted here counts only while its job answers, so what a killed job left behind captures no path.
 */
#include "fs/control/known.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/mounts.h"
#include "fs/control/record.h"
#include "fs/job/options.h"
#include "fs/job/paths.h"

static struct known_job *jobs;
static struct mount_table mount_table;
/* Neither it nor anything above it is a link. Paths tend to come a directory at a time. */
static char *plain;

static struct known_job *job_with_tag(const struct tag *tag)
{
	struct known_job *known = jobs;

	while (known && !tag_equal(&known->tag, tag))
		known = known->next;
	return known;
}

static struct known_job *note_job(const struct tag *tag)
{
	struct known_job *known = job_with_tag(tag);

	if (!known) {
		known = xcalloc(1, sizeof(*known));
		*known = (struct known_job){ .next = jobs, .tag = *tag };
		jobs = known;
	}
	return known;
}

static void note_daemon(const struct daemon_id *id)
{
	struct known_job *known = note_job(&id->tag);

	for (size_t i = 0; i < known->nr_nodes_here; i++)
		if (known->nodes_here[i] == id->node)
			return;
	known->nodes_here = xrealloc(known->nodes_here, (known->nr_nodes_here + 1) * sizeof(*known->nodes_here));
	known->nodes_here[known->nr_nodes_here++] = id->node;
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
	struct known_job *known = note_job(tag);

	json_decref(known->record);
	known->record = json_incref(record);
}

struct known_job *known_jobs(void)
{
	static bool gathered;

	if (gathered)
		return jobs;
	gathered = true;
	mount_table = mounts_read();
	for (size_t i = 0; i < mount_table.count; i++) {
		const struct mount_entry *entry = &mount_table.entries[i];
		struct known_job *known;

		if (!entry->is_stagefs || entry->daemon.uid != geteuid())
			continue;
		note_daemon(&entry->daemon);
		known = note_job(&entry->daemon.tag);
		if (!known->mount_here || strcmp(entry->path, known->mount_here) < 0)
			known->mount_here = entry->path;
	}
	records_each(note_record);
	daemons_here(note_socket);
	return jobs;
}

void jobs_refresh(void)
{
	free(plain);
	plain = NULL;
	for (struct known_job *known = jobs; known; known = known->next) {
		connection_close(&known->connection);
		known->unreachable = false;
	}
}

/* Inside a batch job, only what it started counts. */
static bool counts(const struct known_job *known)
{
	return !batch_job_id() || tag_of_batch(&known->tag, batch_job_id());
}

/* Every node's mount point, as it is spelt on this host. A job that is mounted here is not asked for the others. */
static char **mounts_of(struct known_job *known)
{
	const json_t *source = known->record;
	char *pattern;
	size_t count;

	if (known->mounts)
		return known->mounts;
	if (!source && (known->about || (!known->mount_here && job_connect(known) == 0)))
		source = known->about;
	pattern = json_get_bytes(source, "mount");
	count = !pattern ? 0 : strstr(pattern, "{node}") ? (size_t)json_get_int(source, "nr_nodes") : 1;
	count = MIN(count, JOB_MAX_NODES);
	known->mounts = xcalloc(count + 1, sizeof(*known->mounts));
	for (uint32_t node = 0; node < count; node++) {
		char *typed = pattern_expand(pattern, node, NULL);

		if (path_follow(typed, NULL, &known->mounts[node]) == 0)
			free(typed);
		else
			known->mounts[node] = typed;
	}
	free(pattern);
	return known->mounts;
}

const char *job_label(struct known_job *known)
{
	if (known->mount_here)
		return known->mount_here;
	return (known->record || known->about) && mounts_of(known)[0] ? known->mounts[0] : "an unknown mount point";
}

bool job_has_mount(struct known_job *known, const char *path)
{
	for (char **mount = mounts_of(known); *mount; mount++)
		if (strcmp(*mount, path) == 0)
			return true;
	return false;
}

/* What follows one of the job's mount points in `path`, or NULL. */
static const char *below_any_mount(struct known_job *known, const char *path)
{
	char **mounts = mounts_of(known);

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

			if (!counts(known) || (known->nr_nodes_here > 0) != (pass == 0))
				continue;
			rest = below_any_mount(known, path);
			if (rest && job_connect(known) == 0)
				match = (struct match){ known, rest, match.job != NULL };
		}
	return match;
}

static const struct mount_entry *stagefs_mount_of(const char *path)
{
	const struct mount_entry *entry;

	known_jobs();
	entry = mounts_find(&mount_table, path);
	return entry && entry->is_stagefs ? entry : NULL;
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

/* The reply has the file's "mode", and a link's "target". NULL if there is no such file, or it cannot be reached. */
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

int place_stat(const struct place *place, struct stat *info)
{
	json_t *reply;

	if (!place->job || !stagefs_mount_of(place->path))
		return stat(place->path, info);
	reply = ask_about(place->job, place->inside);
	*info = (struct stat){ .st_mode = (mode_t)json_get_int(reply, "mode") };
	json_decref(reply);
	errno = ENOENT;
	return info->st_mode ? 0 : -1;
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
	err = path_follow(typed, read_link_anywhere, &place->path);
	if (err)
		return reason_set(why, err, "cannot follow the path '%.800s': %s", typed, path_strerror(err));
	entry = stagefs_mount_of(place->path);
	err = entry ? place_in_mount(entry, place, why) : place_elsewhere(place, why);
	if (err)
		place_free(place);
	return err;
}

void place_free(struct place *place)
{
	free(place->path);
	free(place->inside);
	*place = (struct place){ 0 };
}

static int find_by_mount(const char *mount, struct known_job **found, struct reason *why)
{
	struct place place;
	int err = place_find(mount, &place, why);

	if (err)
		return err;
	*found = place.job;
	/* A job that no longer answers can still be named, so that `down` may clear up after it. */
	for (struct known_job *known = jobs; known && !*found; known = known->next)
		if (counts(known) && known->record && job_has_mount(known, place.path))
			*found = known;
	place_free(&place);
	if (!*found)
		return reason_set(why, -ENOENT, "no job of yours has a mount at %s; 'stagectl up' starts one", mount);
	return 0;
}

/* Launchers stay for as long as their daemons do, unless a connection breaks: a hint that costs no launch. */
static bool has_live_launcher(const struct known_job *known)
{
	const json_t *member;
	size_t i;

	json_array_foreach(json_object_get(known->record, "nodes"), i, member) {
		pid_t pid = (pid_t)json_get_int(member, "launcher_pid");

		if (pid > 0 && getsid(pid) == pid)
			return true;
	}
	return false;
}

bool job_seems_alive(struct known_job *known)
{
	/* Even one that is slow to answer: passing over it could send `down` to the wrong job. */
	for (size_t i = 0; i < known->nr_nodes_here; i++)
		if (daemon_lives(daemon_name(&known->tag, known->nodes_here[i]).text))
			return true;
	return has_live_launcher(known) && job_connect(known) == 0;
}

enum likelihood {
	SEEMS_ALIVE,
	ANSWERS,
	MOUNTED,
	RECORDED,
	NR_LIKELIHOODS,
};

static bool is_candidate(struct known_job *known, enum likelihood level)
{
	switch (level) {
	case SEEMS_ALIVE:
		return job_seems_alive(known);
	case ANSWERS:
		return job_connect(known) == 0;
	case MOUNTED:
		return known->mount_here != NULL;
	default:
		return known->record != NULL;
	}
}

static int find_only(struct known_job **found, struct reason *why)
{
	char labels[768] = "";
	size_t count = 0;

	/* With nothing to choose from, there is no need to wait for a daemon that is stopped. */
	if (known_jobs() && !jobs->next && counts(jobs) && (jobs->mount_here || jobs->record)) {
		*found = jobs;
		return 0;
	}
	for (enum likelihood level = 0; level < NR_LIKELIHOODS && count == 0; level++)
		for (struct known_job *known = known_jobs(); known; known = known->next) {
			size_t len = strlen(labels);

			if (!counts(known) || !is_candidate(known, level))
				continue;
			*found = known;
			mounts_of(known);
			snprintf(labels + len, sizeof(labels) - len, "%s%s", count++ ? ", " : "", job_label(known));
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

int job_find(const char *mount, struct known_job **found, struct reason *why)
{
	return mount ? find_by_mount(mount, found, why) : find_only(found, why);
}
