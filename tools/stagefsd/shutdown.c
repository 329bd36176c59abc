/* Taking this node down. `down`, a signal and a failed start all stop it through here, even at once. */
#include <string.h>

#include "fs/base/log.h"
#include "fs/control/mounts.h"
#include "fs/fuse/mount.h"
#include "fs/loop/loop.h"
#include "fs/node/store.h"
#include "staging/prefetch/replication.h"
#include "staging/transfer/staging.h"
#include "staging/writeback/backing.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/mount_point.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/stand_in.h"

static struct mutex stopping;

void node_stop_staging(void)
{
	node.stopping = true;
	mutex_lock(&stopping);
	if (node.staging_runs) {
		backing_stop();
		staging_stop();
	}
	replication_end();
	node.staging_runs = false;
	mutex_unlock(&stopping);
}

void node_unmount(void)
{
	mutex_lock(&stopping);
	node.mounted = false;
	if (node.mount_started)
		mount_stop();
	node.mount_started = false;
	mutex_unlock(&stopping);
}

static int settle_folder(bool keep, struct reason *why)
{
	int err;

	blocking_begin(BLOCKING_LONG);
	err = keep ? folders_flush(why) : folders_remove(why);
	blocking_end();
	for (uint32_t disk = 0; !err && disk < job.nr_disks; disk++)
		log_info("%s the store %s", keep ? "kept" : "removed", job.disk_paths[disk]);
	return err;
}

void node_remove_mount_point(void)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, job.mount_path);
	const bool shared = job.nr_nodes > 1 && !strstr(node.options.text[OPTION_MOUNT], "{node}");

	/* Removing a directory takes every mount on it away, a later job's or another host's. And a mount may hang. */
	if (!(entry && entry->is_stagefs) && !mount_point_is_occupied(job.mount_path) &&
	    !(shared && node.leaves_others))
		remove_made(job.mount_path, node.made);
	mount_point_vacate();
	mounts_free(&table);
}

int node_close_store(bool keep, struct reason *why)
{
	static bool closed;
	int err = 0;

	/* Its partner removes its folders. */
	if (job.stands_in) {
		node.store_is_open = false;
		return 0;
	}
	stand_in_end();
	mutex_lock(&stopping);
	if (node.store_is_open) {
		node.store_is_open = false;
		err = store_close(keep);
	}
	if (err && keep)
		reason_set(why, err, "cannot flush the store %s: %s; resume it before this host restarts",
			   job.store_path, strerror(-err));
	else if (job.store_path && !closed)
		err = settle_folder(keep, why);
	if (job.mount_path && !closed) {
		blocking_begin(BLOCKING_LONG);
		node_remove_mount_point();
		blocking_end();
	}
	closed = true;
	mutex_unlock(&stopping);
	return err;
}
