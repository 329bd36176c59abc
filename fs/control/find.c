/*
 * Finds the user's jobs. Three sources tell of one: the mount table, the sockets of this network namespace, and the
 * records on this host.
 */
#include "fs/control/known.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/paths.h"
#include "fs/cluster/options.h"
#include "fs/control/mounts.h"
#include "fs/control/record.h"

static struct known_job *jobs;
static struct mount_table mount_table;

struct known_job *job_with_tag(const struct tag *tag)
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

bool job_counts(const struct known_job *known)
{
	return !batch_job_id() || tag_of_batch(&known->tag, batch_job_id());
}

char **job_mounts(struct known_job *known)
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
	return (known->record || known->about) && job_mounts(known)[0] ? known->mounts[0] : "an unknown mount point";
}

bool job_has_mount(struct known_job *known, const char *path)
{
	for (char **mount = job_mounts(known); *mount; mount++)
		if (strcmp(*mount, path) == 0)
			return true;
	return false;
}

const struct mount_entry *stagefs_mount_of(const char *path)
{
	const struct mount_entry *entry;

	known_jobs();
	entry = mounts_find(&mount_table, path);
	return entry && entry->is_stagefs ? entry : NULL;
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
		if (job_counts(known) && known->record && job_has_mount(known, place.path))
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
	if (known_jobs() && !jobs->next && job_counts(jobs) && (jobs->mount_here || jobs->record)) {
		*found = jobs;
		return 0;
	}
	for (enum likelihood level = 0; level < NR_LIKELIHOODS && count == 0; level++)
		for (struct known_job *known = known_jobs(); known; known = known->next) {
			size_t len = strlen(labels);

			if (!job_counts(known) || !is_candidate(known, level))
				continue;
			*found = known;
			job_mounts(known);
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
