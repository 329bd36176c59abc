/* Mounts the node: for the whole host if it can, and else, for `run`, in a namespace of the job's own. */
#include "fs/fuse/mount.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/cluster/launcher.h"
#include "fs/control/mounts.h"
#include "fs/fuse/device.h"
#include "fs/loop/loop.h"
#include "fs/mirror/catch_up.h"
#include "tools/stagefsd/mount_point.h"
#include "tools/stagefsd/namespace.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/old_mount.h"

static int device_fd;

static void mount_ended(void)
{
	if (node.mounted)
		log_warning("%s was unmounted; the store goes on serving the other nodes", job.mount_path);
	node.mounted = false;
}

static int mount_on_host(void *why)
{
	device_fd = mount_make(job.mount_path, daemon_name(&node.tag, job.self).text, why);
	return MIN(device_fd, 0);
}

static int start(void *why)
{
	const int err = mount_start(device_fd, mount_ended, why);

	node.mount_started = node.mounted = !err;
	catch_up_allow();
	return err;
}

/* `why` has the reason why the host's own way failed. */
static int mount_in_namespace(struct reason *why)
{
	struct reason first, second;
	struct inner_mount inner;
	/* A mount may have spread here from a namespace whose daemons take their own turns. */
	int err = mount_point_check_free(job.mount_path, why);

	mount_explain_refusal(job.mount_path, why);
	first = *why;
	if (err || job.allow_other)
		return -EPERM;
	if (!node.options.for_run)
		return reason_set(
			why, -EPERM, "%.800s; or use 'stagectl run', which can mount without fusermount3%s", first.text,
			node.resumed ? ": with these same options and '-- true', it saves what the stores hold" : "");
	err = namespace_make(daemon_name(&node.tag, job.self).text, &inner, &second);
	if (err)
		return reason_set(why, err, "%.600s; and %.300s", first.text, second.text);
	device_fd = inner.device_fd;
	device_give_spare(inner.spare_fd);
	job.root_path = xasprintf("/proc/%d/fd/%d", (int)getpid(), inner.root_fd);
	job.own_ids_only = true;
	return 0;
}

int node_show_in_place(struct reason *why)
{
	struct reason cause;
	const int err =
		node.options.in_place && node.mounted && !job.own_ids_only ? namespace_make(NULL, NULL, &cause) : 0;

	return err ? reason_set(why, err, "cannot run in place in %.600s: %.200s; give a --mount, and use that path",
				job.backing_path, cause.text)
		   : 0;
}

int node_mount(struct reason *why)
{
	int lock_fd = lock_mount_point(job.mount_path), err = mount_point_check_free(job.mount_path, why);

	job.root_path = job.mount_path;
	if (!err && loop_call(mount_on_host, why) != 0)
		err = mount_in_namespace(why);
	if (!job.own_ids_only)
		mount_point_vacate();
	job.hides_ids = job.own_ids_only || (node.options.in_place && geteuid() != 0 && !job.allow_other);
	if (!err) {
		old_mount_note();
		err = loop_call(start, why);
	}
	close_once(&lock_fd);
	return err;
}
