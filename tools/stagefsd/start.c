/* The steps that start a node. Whatever a step sets up is noted in `node` at once, so that a failure can be undone. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/base/log.h"
#include "fs/base/paths.h"
#include "fs/client/vfs.h"
#include "fs/cluster/address.h"
#include "fs/cluster/launcher.h"
#include "fs/cluster/tree.h"
#include "fs/control/server.h"
#include "fs/control/startup.h"
#include "fs/mirror/mirror.h"
#include "fs/mirror/ship.h"
#include "fs/net/broadcast.h"
#include "fs/net/funnel.h"
#include "fs/net/nodes.h"
#include "fs/net/rpc.h"
#include "fs/net/tcp.h"
#include "fs/node/node.h"
#include "fs/node/object_check.h"
#include "fs/node/store.h"
#include "fs/node/strays.h"
#include "fs/storage/disk.h"
#include "fs/storage/page_cache.h"
#include "staging/prefetch/replication.h"
#include "staging/transfer/staging.h"
#include "staging/writeback/backing.h"
#include "tools/stagefsd/fence.h"
#include "tools/stagefsd/find_stores.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/mount_point.h"
#include "tools/stagefsd/namespace.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/old_mount.h"
#include "tools/stagefsd/stand_in.h"

static int refuse_order(struct reason *why)
{
	return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
}

static int check_fuse(struct reason *why)
{
	int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);

	if (fd < 0)
		return reason_set(
			why, -errno, "cannot open /dev/fuse: %s; %s", strerror(errno),
			errno == EACCES
				? "ask the administrator to give it mode 0666"
				: "ask the administrator to load the fuse module, or give the container that device");
	close(fd);
	return 0;
}

static int open_chosen_log(struct reason *why)
{
	char *directory, *name;
	int err = node_path(OPTION_LOG, node.options.text[OPTION_LOG], &directory, why);

	if (err)
		return err;
	name = xasprintf("stagefsd-%u-%s.log", job.self, node.host);
	if (path_below(directory, job.mount_path))
		err = reason_set(why, -EINVAL, "the log directory %s is inside the mount point; choose another --log",
				 directory);
	else
		err = log_to(directory, name, why);
	free(name);
	free(directory);
	return err;
}

int node_list_addresses(json_t *answer, struct reason *why)
{
	const char *network = node.options.text[OPTION_NETWORK];
	struct address_list list = { 0 };
	int err = network || job.nr_nodes > 1 ? addresses_here(network, node.host, &list, why) : 0;
	json_t *texts = json_array();

	for (size_t i = 0; i < list.count; i++)
		json_array_append_new(texts, json_string(address_text(&list.items[i]).text));
	json_object_set_new(answer, "addresses", texts);
	json_object_set_new(answer, "network_namespace", namespace_identity("net"));
	free(list.items);
	return err;
}

int order_prepare(const json_t *order, json_t *answer, struct reason *why)
{
	json_t *warnings = json_array();
	int err = node_learn(order, why);

	json_object_set_new(answer, "warnings", warnings);
	json_object_set(answer, "made", node.made);
	node.restarted = json_get_bool(order, "restart");
	if (json_is_integer(json_object_get(order, "store_number")))
		node.store_number = (uint32_t)json_get_int(order, "store_number");
	/* The store's lock says so too, but not on every file system. */
	if (!err && node.restarted && daemon_lives(daemon_name(&node.tag, job.self).text))
		err = reason_set(why, -EBUSY, "its daemon still runs; see 'stagectl status'");
	if (!err)
		err = node_path(OPTION_MOUNT, node.options.text[OPTION_MOUNT], &job.mount_path, why);
	if (!err && node.options.text[OPTION_LOG])
		err = open_chosen_log(why);
	if (!err && node.options.text[OPTION_CPUS])
		err = cpus_confine(node.options.text[OPTION_CPUS], warnings, why);
	if (!err)
		err = limits_check(warnings, why);
	if (!err)
		err = node_find_backing(why);
	if (!err)
		err = check_fuse(why);
	if (!err)
		err = folder_choose_bases(warnings, why);
	if (!err)
		folder_follow_kept(json_object_get(order, "kept_path"));
	if (!err)
		err = node_list_addresses(answer, why);
	if (!err)
		err = mount_point_prepare(job.mount_path, node.made, why);
	if (err)
		return err;
	json_object_set_new(answer, "mount", json_bytes(job.mount_path));
	json_object_set_new(answer, "store", json_bytes(node.store_bases[0]));
	if (!node.options.text[OPTION_RESUME])
		json_object_set_new(answer, "kept", stores_list(false));
	json_object_set_new(answer, "mount_namespace", namespace_identity("mnt"));
	return 0;
}

static int settle_capacity(struct reason *why)
{
	double total = 0;

	job.capacity_bytes = node.options.capacity_bytes;
	if (node.options.capacity_share <= 0)
		return 0;
	for (uint32_t i = 0; i < node.nr_bases; i++) {
		struct statvfs disk;

		if (statvfs(node.store_bases[i], &disk) != 0 || disk.f_blocks == 0)
			return reason_set(why, -EINVAL,
					  "the disk of the store %s does not tell its size; give --capacity in bytes",
					  node.store_bases[i]);
		if (!folder_base_shares_disk(i))
			total += (double)disk.f_blocks * (double)disk.f_frsize;
	}
	job.capacity_bytes = MAX((uint64_t)(total * node.options.capacity_share), 1);
	return 0;
}

struct opening {
	struct address address;
	uint16_t port;
	struct reason *why;
};

static int open_store(void *why)
{
	struct reason cause;
	const int err = store_open(job.store_path, &cause);

	if (err == -ENOSPC || err == -EDQUOT)
		return reason_set(why, err, "%.900s; free some space there%s", cause.text,
				  node.resumed ? "" : ", or choose another --store");
	node.store_is_open = !err;
	return err ? reason_set(why, err, "%s", cause.text) : 0;
}

static int start_listening(void *arg)
{
	struct opening *opening = arg;
	struct sockaddr_storage socket;
	const socklen_t len = address_to_socket(&opening->address, 0, &socket);
	const int err = rpc_listen(&socket, len);

	if (err)
		return reason_set(opening->why, err,
				  "cannot listen on %s: %s; bring that interface up, or choose another --network",
				  address_text(&opening->address).text, strerror(-err));
	opening->port = address_port(&socket);
	return 0;
}

static int use_fabric(const struct address *address, struct reason *why)
{
	struct sockaddr_storage socket;

	address_to_socket(address, 0, &socket);
	return rpc_use_fabric(&socket, node.restarted, why);
}

/* What a node sends over the loopback interface never leaves its host. */
static int choose_encryption(const struct address *address, struct reason *why)
{
	if (!tcp_init(options_trust_network(&node.options) || address_is_loopback(address)))
		return 0;
	return reason_set(why, -ENOSYS,
			  "cannot encrypt traffic, since OpenSSL does not offer AES-256-GCM here; "
			  "check its configuration, or give --trust-network");
}

int node_listen(const json_t *order, json_t *answer, struct reason *why)
{
	struct opening opening = { .why = why };
	int err = address_parse(json_get_word(order, "address"), &opening.address) ? refuse_order(why) : 0;

	if (!err)
		err = choose_encryption(&opening.address, why);
	if (!err && node.options.fabric)
		err = use_fabric(&opening.address, why);
	if (!err)
		err = loop_call(start_listening, &opening);
	json_object_set_new(answer, "port", json_integer(opening.port));
	return err;
}

int order_open(const json_t *order, json_t *answer, struct reason *why)
{
	int err = 0;

	node.resumed = node.options.text[OPTION_RESUME] != NULL;
	if (!json_get_hex(order, "job_id", job.id, sizeof(job.id)))
		err = refuse_order(why);
	job.epoch = (uint32_t)json_get_int(order, "epoch");
	job.timeout_ns = options_timeout_ns(&node.options);
	/* A site that forbids nodes to launch one another still lets their daemons talk. */
	job.fan_out = options_fan_out(&node.options);
	job.copies = node.resumed ? node.options.copies : MAX(node.options.copies, 1);
	job.root_layout = node.options.layout;
	job.allow_other = node.options.text[OPTION_ALLOW_OTHER] != NULL;
	job.no_passthrough = node.options.text[OPTION_NO_PASSTHROUGH] != NULL;
	if (!err)
		err = node_listen(order, answer, why);
	if (!err)
		err = settle_capacity(why);
	if (!err && !job.stands_in)
		err = node.resumed ? stores_take(why)
				   : folders_make(json_get_int(order, "started_ns"), MARK_STARTING, why);
	crash_point("start-folders");
	if (!err)
		err = loop_call(open_store, why);
	crash_point("start-opened");
	/* In a job that runs, the other homes know those leases, and this one waits when it rejoins. */
	if (!err && node.resumed && !node.restarted)
		old_mount_outwait();
	return err;
}

/* The node table that "join" brought, kept until "commit". */
static json_t *first_table;

struct joining {
	const json_t *table, *lineage;
	uint32_t contact; /* for a restart: a node that runs */
	struct reason *why;
	bool alone; /* no such node has answered */
};

static int refuse_unreached(const struct joining *joining, uint32_t peer)
{
	const json_t *row = json_array_get(joining->table, peer);
	const char *address = json_get_word(row, "address");

	return reason_set(
		joining->why, -EHOSTDOWN,
		"cannot reach node %u (%s) at %.*s, port %d; choose another --network, or look for a firewall", peer,
		job.nodes[peer].host, (int)strcspn(address, "/"), address, (int)json_get_int(row, "port"));
}

/* Calls its parent in a tree from node 0, and the next node. So every node calls and is called, and none by many. */
static int reach_neighbour(void *arg, size_t i)
{
	uint32_t peer = i == 0 ? wide_tree_parent(job.self, 0) : (job.self + 1) % job.nr_nodes;

	return control_ask(peer, "hello", NULL, NULL, NULL) == 0 ? 0 : refuse_unreached(arg, peer);
}

static int reach_job(struct joining *joining)
{
	if (!node.restarted)
		return fiber_each(2, 2, reach_neighbour, joining);
	joining->alone = !rejoin_announce();
	/* Nodes that are only silent are told when they return. */
	if (joining->alone && node_state(joining->contact) == NODE_DEAD)
		return refuse_unreached(joining, joining->contact);
	return 0;
}

static int check_root(struct reason *why)
{
	struct attr_change change = { .what = SET_LAYOUT, .layout = node.options.layout };
	struct found root;
	int err = vfs_getattr(ROOT_INO, &root);

	if (!err && job.self == 0 && node.resumed && node.options.text[OPTION_LAYOUT])
		err = vfs_setattr(FROM_DAEMON, ROOT_INO, &change, NULL);
	return err ? reason_set(why, err, "cannot read the root directory from node 0: %s", strerror(-err)) : 0;
}

static int await_protection(struct reason *why)
{
	const uint32_t partner = partner_of(job.self, job.nr_nodes);
	const int err = mirror_await_protected();

	if (!err)
		return 0;
	return reason_set(why, err, "node %u (%s) cannot keep its second copy: %s; %s", partner,
			  job.nodes[partner].host, strerror(-err),
			  err == -EHOSTDOWN ? "choose another --network, or look for a firewall"
					    : "choose another --store");
}

static int serve(void *arg)
{
	struct joining *joining = arg;
	int err = fs_init();

	if (err)
		return reason_set(joining->why, err, "cannot read the database of the store %s", job.store_path);
	staging_init();
	replication_init();
	node.staging_runs = true;
	queries_init();
	report_init();
	ranks_init();
	watch_init();
	namespace_init();
	rejoin_init();
	stop_init();
	fence_init();
	stand_in_init();
	fence_start(joining->lineage);
	broadcast_serve();
	funnel_serve();
	err = node_start_backing(joining->why);
	if (!err)
		err = control_start(job.stands_in ? NULL : daemon_name(&node.tag, job.self).text, joining->why);
	if (err)
		return err;
	strays_adopt();
	if (node.resumed && node.restarted)
		object_check_require();
	err = rpc_start();
	if (err)
		return reason_set(joining->why, err, "cannot serve other nodes: %s", strerror(-err));
	mirror_start();
	err = reach_job(joining);
	if (!err && job_is_mirrored() && !node.resumed)
		err = await_protection(joining->why);
	if (!err && node.resumed)
		err = object_check_run(joining->why);
	if (err)
		return err;
	fs_recover();
	strays_adopt_readers();
	err = wide_tree_parent(job.self, 0) == 0 && !node.restarted ? check_root(joining->why) : 0;
	if (!err)
		err = node_check_backing(joining->why);
	return err ? err : backing_recover(joining->why);
}

int order_join(const json_t *order, json_t *answer, struct reason *why)
{
	struct joining joining = { json_object_get(order, "table"), json_object_get(order, "lineage"),
				   (uint32_t)json_get_int(order, "contact"), why, false };
	int err = json_get_hex(order, "secret", job.secret, sizeof(job.secret)) ? 0 : refuse_order(why);

	job.vacant_ns = MAX(json_get_int(order, "vacant_ns"), 0);
	node.resume_command = json_get_bytes(order, "resume_command");
	first_table = json_incref(json_object_get(order, "table"));
	if (!err && (joining.contact >= job.nr_nodes || !table_read(joining.table)))
		err = refuse_order(why);
	if (!err)
		err = loop_call(serve, &joining);
	if (!err && !job.stands_in)
		err = node_mount(why);
	json_object_set_new(answer, "alone", json_boolean(joining.alone));
	return err;
}

/* Without a flush, the stores could not be found after a power cut. The start need not wait for it. */
static void settle_folders(void *arg)
{
	struct reason why;

	(void)arg;
	blocking_begin(BLOCKING_LONG);
	folders_flush(&why);
	folders_remove_inside(UNLISTED_FOLDER);
	blocking_end();
}

static int note_committed(void *arg)
{
	(void)arg;
	node.committed = true;
	if (!job.stands_in) {
		fiber_spawn(settle_folders, NULL);
		page_cache_watch(node.options.fatal_memory_bytes);
	}
	staging_begin();
	return 0;
}

int order_commit(const json_t *order, json_t *answer, struct reason *why)
{
	int err = node.options.text[OPTION_LOG] || job.stands_in ? 0 : log_to(job.store_path, "log", why);

	(void)answer;
	if (!err)
		err = node_show_in_place(why);
	if (err)
		return err;
	if (job.stands_in)
		return loop_call(note_committed, NULL);
	crash_point("start-commit");
	folders_mark(MARK_STARTING, false);
	folders_mark(MARK_REMOVING, false);
	node_leave_record(json_object_get(order, "record"), first_table);
	json_decref(first_table);
	log_info("stagefsd %s is node %u of %u, on %s: mount %s, store %s", STAGEFS_VERSION, job.self, job.nr_nodes,
		 node.host, job.mount_path, job.store_path);
	return loop_call(note_committed, NULL);
}
