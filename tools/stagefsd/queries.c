/* Commands that ask about the job and its files: hello, status, where, layout, list and readlink. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/text.h"
#include "fs/client/vfs.h"
#include "fs/control/server.h"
#include "fs/control/startup.h"
#include "fs/fuse/mount.h"
#include "fs/mirror/link.h"
#include "fs/mirror/ship.h"
#include "fs/net/nodes.h"
#include "fs/net/rpc.h"
#include "fs/net/tcp.h"
#include "fs/node/store.h"
#include "fs/proto/protocol.h"
#include "fs/proto/replicas.h"
#include "fs/storage/disk.h"
#include "fs/storage/space.h"
#include "staging/transfer/staging.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/stand_in.h"

#define LIST_BATCH 128

static void set_count(json_t *object, const char *key, uint64_t count)
{
	json_object_set_new(object, key, json_integer((json_int_t)MIN(count, INT64_MAX)));
}

static int serve_hello(struct control_call *call, json_t *args, json_t *reply)
{
	char *pattern = replace_all(node.options.text[OPTION_MOUNT], "{job}", node.batch_id ? node.batch_id : "{job}");

	(void)call;
	(void)args;
	set_count(reply, "node", job.self);
	set_count(reply, "nr_nodes", job.nr_nodes);
	json_object_set_new(reply, "host", json_bytes(node.host));
	json_object_set_new(reply, "mount", json_bytes(pattern));
	json_object_set_new(reply, "job_id", json_hex(job.id, sizeof(job.id)));
	json_object_set_new(reply, "stopping", json_boolean(node.stopping));
	set_count(reply, "pid", (uint64_t)table_pid(job.self));
	set_count(reply, "timeout_ns", (uint64_t)job.timeout_ns);
	set_count(reply, "copies", job.copies);
	free(pattern);
	return 0;
}

static json_t *network_status(void)
{
	struct rpc_counts counts = rpc_counts();
	json_t *network = json_pack("{s:s, s:s?}", "transport", counts.fabric.provider ? "fabric" : "tcp", "provider",
				    counts.fabric.provider);

	json_object_set_new(network, "encrypted", json_boolean(tcp_encrypts()));
	json_object_set_new(network, "trusted", json_boolean(options_trust_network(&node.options)));
	set_count(network, "connections", counts.connections);
	set_count(network, "connections_opened", counts.connections_opened);
	set_count(network, "calls_sent", counts.calls_sent);
	set_count(network, "calls_served", counts.calls_served);
	set_count(network, "recalls_sent", rpc_count_sent(OP_RECALL) + rpc_count_sent(OP_RELAY_RECALL));
	set_count(network, "fabric_messages", counts.fabric.messages);
	set_count(network, "fabric_dropped", counts.fabric.dropped);
	set_count(network, "rma_bytes", counts.fabric.rma_bytes);
	return network;
}

static json_t *disk_status(void)
{
	const struct store_health health = store_health();
	json_t *disk = json_pack("{s:s?, s:o, s:b}", "error", health.err ? strerror(-health.err) : NULL, "store",
				 health.err ? json_bytes(job.disk_paths[health.disk]) : json_null(), "names_in_memory",
				 health.names_in_memory);

	set_count(disk, "flawed_files", health.flawed_files);
	return disk;
}

static json_t *second_copy_row(uint32_t n, enum protection protection, int err)
{
	static const char *const states[] = {
		[PROTECTED] = "current", [CATCHING_UP] = "catching_up", [UNPROTECTED] = "behind", [CUT_OFF] = "behind"
	};
	const char *cause = err == -EHOSTDOWN || err == -ESHUTDOWN ? "it is not up" : strerror(-err);

	return json_pack("{s:i, s:s, s:s?, s:b}", "partner", (int)partner_of(n, job.nr_nodes), "state",
			 states[protection], "error", protection >= UNPROTECTED ? cause : NULL, "refuses_changes",
			 protection == CUT_OFF);
}

static json_t *second_copy_status(void)
{
	enum protection protection;
	int err;

	if (!job_is_mirrored())
		return json_null();
	protection = mirror_protection(&err);
	return second_copy_row(job.self, protection, err);
}

static int serve_node_status(struct control_call *call, json_t *args, json_t *reply)
{
	const char *reason = "the node is not mounted";
	struct store_space space;
	bool passthrough;

	if (json_get_bool(args, "check_partner"))
		link_probe();
	if (!node.store_is_open)
		return control_fail(call, -ESHUTDOWN, "it is stopping");
	if (job.stands_in)
		return json_object_set_new(reply, "transfers", staging_transfers());
	space = store_space();
	passthrough = node.mounted && mount_passthrough(&reason);
	json_object_set_new(reply, "state", json_string(node.mounted ? "up" : "unmounted"));
	set_count(reply, "pid", (uint64_t)table_pid(job.self));
	set_count(reply, "used_bytes", space.used_bytes);
	set_count(reply, "free_bytes", space.free_bytes);
	set_count(reply, "copy_bytes", replicas_bytes());
	set_count(reply, "second_bytes", second_bytes());
	set_count(reply, "inodes", space.used_inodes);
	json_object_set_new(reply, "mount", json_bytes(job.mount_path));
	json_object_set_new(reply, "store", json_bytes(job.store_path));
	json_object_set_new(reply, "stores", json_array());
	for (uint32_t disk = 0; disk < job.nr_disks; disk++)
		json_array_append_new(json_object_get(reply, "stores"), json_bytes(job.disk_paths[disk]));
	json_object_set_new(reply, "data_path", json_string(passthrough ? "passthrough" : "direct_io"));
	json_object_set_new(reply, "data_path_reason", json_bytes(reason));
	json_object_set_new(reply, "disk", disk_status());
	json_object_set_new(reply, "second_copy", second_copy_status());
	json_object_set_new(reply, "network", network_status());
	/* A read that fails would fail this whole answer. */
	return json_object_set_new(reply, "transfers",
				   store_health().names_unreadable ? json_array() : staging_transfers());
}

static json_t *node_row(uint32_t n, json_t *said, json_t *transfers)
{
	json_t *row = down_node_row(n, job.nodes[n].host, table_pid(n));

	json_array_extend(transfers, json_object_get(said, "transfers"));
	json_object_update_existing(row, said);
	if (!said && node_is_lost(n))
		json_object_set_new(row, "cause", json_string(node_state(n) == NODE_DEAD ? "dead" : "silent"));
	if (said && table_has_stand_in(n))
		json_object_update_new(row, json_pack("{s:s, s:b}", "cause", "dead", "stand_in", true));
	return row;
}

/* Returns whether any one node could be lost. An idle node need not have noticed that its partner is. */
static bool settle_protection(json_t *rows)
{
	bool is_protected = job_is_mirrored();
	json_t *row;
	size_t n;

	json_array_foreach(rows, n, row) {
		const json_t *copy = json_object_get(row, "second_copy");
		const json_t *partner = json_array_get(rows, partner_of((uint32_t)n, job.nr_nodes));

		if (json_is_object(copy) && !json_is_object(json_object_get(partner, "second_copy")))
			json_object_set_new(
				row, "second_copy",
				second_copy_row((uint32_t)n,
						json_get_bool(copy, "refuses_changes") ? CUT_OFF : UNPROTECTED,
						-EHOSTDOWN));
		is_protected &= strcmp(json_get_word(json_object_get(row, "second_copy"), "state"), "current") == 0;
	}
	return is_protected;
}

static int serve_status(struct control_call *call, json_t *args, json_t *reply)
{
	json_t *rows = json_array(), *transfers = json_array(), *wish;
	struct control_group group = control_group_begin();
	uint64_t used = 0, available = 0;
	struct space space;

	(void)call;
	(void)args;
	/* vfs_space() waits for removals to free their space; with a node lost it would only wait for that node again.
	 */
	control_ask_all(&group, "hello", NULL);
	if (group.nr_lost == 0 && node.store_is_open)
		vfs_space(&space);
	wish = json_pack("{s:b}", "check_partner", group.nr_lost == 0);
	control_ask_all(&group, "node-status", wish);
	json_decref(wish);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		json_array_append_new(rows, node_row(n, group.replies[n], transfers));
		used += (uint64_t)json_get_int(group.replies[n], "used_bytes");
		available += (uint64_t)json_get_int(group.replies[n], "free_bytes");
	}
	json_object_set_new(reply, "backing", node_backing_status(!group.net.nodes[0].lost));
	control_group_end(&group);
	json_object_set_new(reply, "version", json_string(STAGEFS_VERSION));
	set_count(reply, "used_bytes", used);
	set_count(reply, "free_bytes", available);
	set_count(reply, "copies", job_is_mirrored() ? 2 : 1);
	json_object_set_new(reply, "protected", json_boolean(settle_protection(rows)));
	json_object_set_new(reply, "nodes", rows);
	return json_object_set_new(reply, "transfers", transfers);
}

static int resolve(const json_t *args, struct found *found)
{
	char *path = json_get_bytes(args, "path");
	int err = !path ? -EINVAL : !node.store_is_open ? -ESHUTDOWN : vfs_resolve(path, found);

	if (err == -EIO && json_get_bool(args, "stand_in") && stand_ins_start())
		err = vfs_resolve(path, found);
	free(path);
	return err == -ESTALE ? -ENOENT : err;
}

static int serve_readlink(struct control_call *call, json_t *args, json_t *reply)
{
	char target[PATH_MAX];
	struct found found;
	int err = resolve(args, &found);

	(void)call;
	if (err)
		return err;
	set_count(reply, "mode", found.attr.mode);
	set_count(reply, "uid", found.attr.uid);
	if (!S_ISLNK(found.attr.mode))
		return 0;
	err = vfs_readlink(found.attr.ino, target);
	return err < 0 ? err : json_object_set_new(reply, "target", json_bytes(target));
}

/* Some of a directory's "names", and the "cookie" to go on from unless that was all. */
static int serve_list(struct control_call *call, json_t *args, json_t *reply)
{
	struct dir_entry *entries;
	struct found found;
	int count = resolve(args, &found);
	json_t *names;

	(void)call;
	if (count || !S_ISDIR(found.attr.mode))
		return count ? count : -ENOTDIR;
	entries = xcalloc(LIST_BATCH, sizeof(*entries));
	count = vfs_list(found.attr.ino, (uint64_t)json_get_int(args, "cookie"), entries, LIST_BATCH);
	names = json_array();
	for (int i = 0; i < count; i++)
		json_array_append_new(names, json_bytes(entries[i].name));
	json_object_set_new(reply, "names", names);
	if (count > 0)
		json_object_set_new(reply, "cookie", json_integer((json_int_t)entries[count - 1].cookie));
	free(entries);
	return count == -ESTALE ? -ENOENT : MIN(count, 0);
}

static int serve_layout(struct control_call *call, json_t *args, json_t *reply)
{
	const char *name = json_get_word(args, "layout");
	enum layout layout;
	struct found found;
	int err = resolve(args, &found);

	if (!err && *name) {
		if (parse_layout(name, &layout) != 0)
			return -EINVAL;
		if (!S_ISDIR(found.attr.mode))
			return control_fail(call, -ENOTDIR,
					    "not a directory: a file keeps the layout that it was made with");
		err = vfs_setattr(FROM_DAEMON, found.attr.ino,
				  &(struct attr_change){ .what = SET_LAYOUT, .layout = layout }, &found);
	}
	return err ? err
		   : json_object_set_new(reply, "layout", json_string(layout_name((enum layout)found.attr.layout)));
}

/* Sums up the files below a directory. What is removed meanwhile is left out, and hard links count once. */
struct usage_scan {
	struct held_bytes *held, *file_held; /* by node */
	uint64_t *copy_bytes;
	struct replica_id files[LIST_BATCH]; /* whose copies are still to be counted */
	size_t nr_files;
	uint64_t *pending; /* directories still to list */
	size_t nr_pending, room;
	json_t *linked; /* its keys are the inodes met that have several names */
};

static bool met_before(struct usage_scan *scan, uint64_t ino)
{
	char key[20];

	snprintf(key, sizeof(key), "%llx", (unsigned long long)ino);
	if (json_object_get(scan->linked, key))
		return true;
	json_object_set_new(scan->linked, key, json_true());
	return false;
}

static void count_copies(struct usage_scan *scan)
{
	replicas_where(scan->files, scan->nr_files, scan->copy_bytes);
	scan->nr_files = 0;
}

static int count_inode(struct usage_scan *scan, uint64_t ino, uint32_t mode)
{
	struct found found;
	int err;

	if (S_ISDIR(mode)) {
		if (scan->nr_pending == scan->room) {
			scan->room = 2 * scan->room + 16;
			scan->pending = xrealloc(scan->pending, scan->room * sizeof(*scan->pending));
		}
		scan->pending[scan->nr_pending++] = ino;
	}
	if (!S_ISREG(mode))
		return 0;
	err = vfs_getattr(ino, &found);
	if (!err && found.attr.nlink > 1 && met_before(scan, ino))
		return 0;
	if (!err)
		err = vfs_where(ino, scan->file_held);
	for (uint32_t n = 0; !err && n < job.nr_nodes; n++) {
		scan->held[n].own += scan->file_held[n].own;
		scan->held[n].second += scan->file_held[n].second;
	}
	if (!err)
		scan->files[scan->nr_files++] = (struct replica_id){ .ino = ino, .version = found.attr.version };
	if (scan->nr_files == LIST_BATCH)
		count_copies(scan);
	return err == -ESTALE ? 0 : err;
}

static int count_directory(struct control_call *call, struct usage_scan *scan, uint64_t dir)
{
	struct dir_entry *entries = xcalloc(LIST_BATCH, sizeof(*entries));
	uint64_t cookie = 0;
	int count = 0, err = 0;

	while (!err && (count = vfs_list(dir, cookie, entries, LIST_BATCH)) > 0) {
		for (int i = 0; !err && i < count; i++)
			err = count_inode(scan, entries[i].ino, entries[i].type);
		cookie = entries[count - 1].cookie;
		fiber_yield();
		if (control_client_gone(call) || !node.store_is_open)
			err = -ECANCELED;
	}
	free(entries);
	return err ? err : count == -ESTALE || count == -ENOENT ? 0 : count;
}

static json_t *holder_row(const struct usage_scan *scan, uint32_t n)
{
	json_t *row = json_pack("{s:i, s:s}", "node", (int)n, "host", job.nodes[n].host);

	set_count(row, "bytes", scan->held[n].own + scan->copy_bytes[n]);
	set_count(row, "copy_bytes", scan->copy_bytes[n]);
	if (job_is_mirrored())
		set_count(row, "second_bytes", scan->held[n].second);
	return row;
}

static int serve_where(struct control_call *call, json_t *args, json_t *reply)
{
	struct usage_scan scan = { .linked = json_object(),
				   .held = xcalloc(job.nr_nodes, sizeof(struct held_bytes)),
				   .copy_bytes = xcalloc(job.nr_nodes, sizeof(uint64_t)),
				   .file_held = xcalloc(job.nr_nodes, sizeof(struct held_bytes)) };
	json_t *rows = json_array();
	struct found found;
	int err = resolve(args, &found);

	if (!err)
		err = count_inode(&scan, found.attr.ino, found.attr.mode);
	while (!err && scan.nr_pending)
		err = count_directory(call, &scan, scan.pending[--scan.nr_pending]);
	count_copies(&scan);
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		if (scan.held[n].own || scan.held[n].second || scan.copy_bytes[n])
			json_array_append_new(rows, holder_row(&scan, n));
	json_object_set_new(reply, "nodes", rows);
	json_decref(scan.linked);
	free(scan.pending);
	free(scan.file_held);
	free(scan.copy_bytes);
	free(scan.held);
	return err;
}

void queries_init(void)
{
	control_serve("hello", serve_hello);
	control_serve("status", serve_status);
	control_serve("node-status", serve_node_status);
	control_serve("readlink", serve_readlink);
	control_serve("list", serve_list);
	control_serve("layout", serve_layout);
	control_serve("where", serve_where);
}
