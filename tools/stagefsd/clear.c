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

static int remove_stores(const char *job_id, struct reason *why)
{
	int err = folder_choose_base(NULL, why);
	json_t *list = err ? NULL : folder_list(), *kept;
	size_t i;

	json_array_foreach(list, i, kept) {
		char *name, *path;

		if (err || strcmp(json_get_word(kept, "job_id"), job_id) != 0 || json_get_int(kept, "node") != job.self)
			continue;
		name = json_get_bytes(kept, "name");
		path = xasprintf("%s/%s", node.store_base, name);
		if (json_get_bool(kept, "in_use"))
			err = reason_set(why, -EBUSY, "the store %s is in use, and was left alone", path);
		else
			err = folder_remove(path, why);
		free(path);
		free(name);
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

int obey_clear(const json_t *order, json_t *answer, struct reason *why)
{
	int err = node_learn(order, why);

	(void)answer;
	if (!err)
		err = node_path(OPTION_MOUNT, &job.mount_path, why);
	if (!err)
		err = end_daemon(json_get_bool(order, "force"), why);
	if (!err)
		err = mounts_clear_dead(&node.tag, why);
	if (err < 0)
		return err;
	if (!is_mounted_on(job.mount_path))
		remove_made(job.mount_path, node.made);
	return json_get_bool(order, "remove") ? remove_stores(json_get_word(order, "job_id"), why) : 0;
}
