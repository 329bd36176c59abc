/* Clears up, for `down`, after a daemon that died or no longer answers. It touches only what that one job made. */
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "fs/control/mounts.h"
#include "fs/control/record.h"
#include "fs/control/startup.h"
#include "fs/node/store.h"
#include "tools/stagefsd/find_stores.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/node.h"

#define GREETING_NS (2 * NS_PER_S)
#define DEATH_NS (5 * NS_PER_S)

/* A daemon that was only cut off can still flush its store, which then survives a reboot. */
static int stop_daemon(const char *name, bool force, struct reason *why)
{
	int err = neighbour_ask(name, "hello", NULL, GREETING_NS, NULL, why);

	if (err)
		return -EHOSTDOWN;
	return neighbour_ask(name, "stop-alone", json_pack("{s:b}", "force", force), 2 * GREETING_NS, NULL, why);
}

/* The kernel says which process has the socket, so no stale or reused process ID is ever killed. */
int node_end_daemon(bool force, struct reason *why)
{
	struct daemon_name name = daemon_name(&node.tag, job.self);
	int fd = socket_connect(name.text);
	bool ended;
	pid_t pid;
	int err;

	if (fd < 0)
		return 0;
	pid = socket_peer(fd);
	err = stop_daemon(name.text, force, why);
	if (err && force && pid > 0)
		kill(pid, SIGKILL);
	ended = wait_ready(fd, POLLIN, err && !force ? 0 : awake_ns() + DEATH_NS) == 0;
	close(fd);
	if (ended && !daemon_lives(name.text))
		return 0;
	if (err && !force && err != -EHOSTDOWN && err != -ETIMEDOUT)
		return err;
	return reason_set(why, -EBUSY, "its daemon, process %d, is still there but does not answer; %s", (int)pid,
			  force ? "it may be stuck on its disk" : "'stagectl down --force' ends it");
}

static int clear_mount_and_stores(bool remove, struct reason *why)
{
	/* A store whose disk has gone is no reason to leave the dead mount. */
	struct reason base_why;
	int err = stores_find_for_removal(why), base_err = folder_choose_bases(NULL, &base_why);

	if (!err)
		err = mounts_clear_dead(&node.tag, why);
	if (err >= 0)
		node_remove_mount_point();
	if (err >= 0 && remove)
		err = folders_remove(why);
	if (err >= 0 && remove) {
		stores_remove_unfinished();
		store_forget();
	}
	if (err >= 0 && remove && base_err && base_err != -ENOENT)
		err = reason_set(why, base_err, "%s", base_why.text);
	if (err >= 0)
		record_remove(&node.tag);
	return MIN(err, 0);
}

int order_clear(const json_t *order, json_t *answer, struct reason *why)
{
	int err = node_learn(order, why);

	(void)answer;
	if (!err && !json_get_hex(order, "job_id", job.id, sizeof(job.id)))
		err = reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	if (!err)
		err = node_path(OPTION_MOUNT, node.options.text[OPTION_MOUNT], &job.mount_path, why);
	if (!err)
		err = node_end_daemon(json_get_bool(order, "force"), why);
	return err ? err : clear_mount_and_stores(json_get_bool(order, "remove"), why);
}
