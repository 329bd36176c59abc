/* Clears up, for `down`, after a daemon that died or no longer answers. It touches only what that one job made. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/lines.h"
#include "fs/control/mounts.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/places.h"

/* The kernel says which process has the socket, so no stale or reused process ID is ever killed. */
static int end_daemon(bool force, struct reason *why)
{
	struct daemon_name name = daemon_name(&node.tag, job.self);
	int fd = socket_connect(name.text);
	pid_t pid;

	if (fd < 0)
		return 0;
	pid = socket_peer(fd);
	if (force && pid > 0 && kill(pid, SIGKILL) == 0)
		wait_ready(fd, POLLIN, monotonic_ns() + 5 * NS_PER_S);
	close(fd);
	if (!daemon_lives(name.text))
		return 0;
	return reason_set(why, -EBUSY, "its daemon, process %d, is still there but does not answer; %s", (int)pid,
			  force ? "it may be stuck on its disk" : "'stagectl down --force' ends it");
}

/* Sets *path to this node's folder of that job, or to NULL. Fails if a daemon that we cannot see has it open. */
static int find_folder(const char *job_id, char **path, struct reason *why)
{
	json_t *list = folder_list(), *kept;
	int err = 0;
	size_t i;

	json_array_foreach(list, i, kept) {
		char *name;

		if (*path || strcmp(json_get_word(kept, "job_id"), job_id) != 0 ||
		    json_get_int(kept, "node") != job.self)
			continue;
		name = json_get_bytes(kept, "name");
		*path = xasprintf("%s/%s", node.store_base, name);
		free(name);
		if (json_get_bool(kept, "in_use"))
			err = reason_set(why, -EBUSY,
					 "a daemon still has the store %s open; run 'stagectl down' where it runs",
					 *path);
	}
	json_decref(list);
	return err;
}

/* A later job may be using the mount point; removing the directory would take that job's mount with it. */
static bool is_mounted_on(const char *path)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, path);
	bool mounted = entry && entry->is_stagefs;

	mounts_free(&table);
	return mounted;
}

static int clear_places(const char *job_id, bool remove, struct reason *why)
{
	/* A store whose disk has gone is no reason to leave the dead mount. */
	int base_err = folder_choose_base(NULL, why), err;
	char *folder = NULL;

	err = base_err ? 0 : find_folder(job_id, &folder, why);
	if (!err)
		err = mounts_clear_dead(&node.tag, why);
	if (err >= 0 && !is_mounted_on(job.mount_path))
		remove_made(job.mount_path, node.made);
	if (err >= 0 && remove)
		err = folder ? folder_remove(folder, why) : base_err == -ENOENT ? 0 : base_err;
	free(folder);
	return MIN(err, 0);
}

int obey_clear(const json_t *order, json_t *answer, struct reason *why)
{
	int err = node_learn(order, why);

	(void)answer;
	if (!err)
		err = node_path(OPTION_MOUNT, &job.mount_path, why);
	if (!err)
		err = end_daemon(json_get_bool(order, "force"), why);
	return err ? err : clear_places(json_get_word(order, "job_id"), json_get_bool(order, "remove"), why);
}
