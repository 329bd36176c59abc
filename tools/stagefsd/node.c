/* The node's state, and taking it down. `down`, a signal and a failed start all stop it through here, even at once. */
#include "tools/stagefsd/node.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/log.h"
#include "fs/base/paths.h"
#include "fs/control/mounts.h"
#include "fs/control/startup.h"
#include "fs/fuse/mount.h"
#include "fs/loop/loop.h"
#include "fs/node/store.h"
#include "staging/prefetch/replication.h"
#include "staging/transfer/staging.h"
#include "staging/writeback/backing.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/places.h"

struct node node;

static struct mutex stopping;

/* "look" comes before "prepare", and may have had another node's number. */
static void forget_settings(void)
{
	for (enum job_option option = 0; option < NR_JOB_OPTIONS; option++)
		free(node.options.text[option]);
	for (uint32_t disk = 0; disk < node.options.nr_stores; disk++)
		free(node.options.stores[disk]);
	for (size_t i = 0; i < node.options.nr_excludes; i++)
		free(node.options.excludes[i]);
	free(node.options.excludes);
	node.options = (struct job_options){ 0 };
	free(node.host);
	free(node.batch_id);
	free(job.mount_path);
	job.mount_path = NULL;
}

int node_learn(const json_t *order, struct reason *why)
{
	int64_t self = json_get_int(order, "node"), nr_nodes = json_get_int(order, "nr_nodes");

	if (self < 0 || self >= nr_nodes || nr_nodes > JOB_MAX_NODES ||
	    !tag_parse(json_get_word(order, "tag"), &node.tag))
		return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	forget_settings();
	job.self = node.place = (uint32_t)self;
	job.nr_nodes = (uint32_t)nr_nodes;
	node.host = xstrdup(json_get_word(order, "host"));
	node.batch_id = json_get_bytes(order, "batch_id");
	return options_from_json(json_object_get(order, "options"), &node.options, why);
}

int node_path(enum job_option option, const char *pattern, char **path, struct reason *why)
{
	char *typed = pattern_expand(pattern, option == OPTION_STORE ? node.place : job.self, node.batch_id);
	int err = path_follow(typed, option == OPTION_MOUNT ? read_link_outside : NULL, path);

	if (err)
		reason_set(why, err, "cannot use --%s %.800s: %s", option_name(option), typed, path_strerror(err));
	free(typed);
	return err;
}

bool node_has_mount(const char *path, uint32_t number)
{
	char *typed = pattern_expand(node.options.text[OPTION_MOUNT], number, node.batch_id), *ours = NULL;
	bool same = path && path_follow(typed, read_link_outside, &ours) == 0 && strcmp(ours, path) == 0;

	free(ours);
	free(typed);
	return same;
}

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
	if (!(entry && entry->is_stagefs) && !(shared && node.leaves_others))
		remove_made(job.mount_path, node.made);
	mounts_free(&table);
}

int node_close_store(bool keep, struct reason *why)
{
	static bool closed;
	int err = 0;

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
