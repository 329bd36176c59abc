#include "tools/stagefsd/restore.h"

#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/crash.h"
#include "fs/control/startup.h"
#include "fs/db/journal.h"
#include "fs/fsck/seal.h"
#include "fs/mirror/restore.h"
#include "fs/node/store.h"
#include "staging/rescue/lineage.h"
#include "tools/stagefsd/find_stores.h"
#include "tools/stagefsd/folder.h"
#include "tools/stagefsd/helper.h"
#include "tools/stagefsd/lend.h"
#include "tools/stagefsd/node.h"
#include "tools/stagefsd/old_mount.h"

#define SCRATCH_FOLDER "restoring"
#define BUSY_NS (250 * NS_PER_MS)

static struct helper helper;

int order_restore(const json_t *order, json_t *answer, struct reason *why)
{
	json_t *passed = json_copy((json_t *)order);
	int err = helper.pid ? 0 : helper_start(&helper, why);

	json_object_set_new(passed, "step", json_string("restore-here"));
	if (err)
		json_decref(passed);
	else
		err = helper_ask(&helper, passed, answer, why);
	if (err || json_get_bool(answer, "finished"))
		helper_end(&helper);
	return err;
}

static struct {
	bool is_helper, fetches, is_new, has_scratch;
	struct superblock superblock; /* that the store is to have */
	int identity_fds[JOB_MAX_DISKS];
	uint32_t lender;
	/* What runs in the background. */
	int (*task)(struct reason *why);
	int done_fd, result;
	struct reason cause;
} restore = { .done_fd = -1 };

static char *scratch_path(uint32_t disk)
{
	return xasprintf("%s/" SCRATCH_FOLDER, job.disk_paths[disk]);
}

/* It keeps the node lock, so that no fiber makes another file. One that is just doing so is met in the second try. */
static int abandon(void *arg)
{
	struct reason why;

	(void)arg;
	if (restore.is_new && folders_remove(&why))
		folders_remove(&why);
	else if (restore.has_scratch)
		folders_remove_inside(SCRATCH_FOLDER);
	_exit(0);
}

void restore_undo(void)
{
	helper_end(&helper);
	if (restore.is_helper)
		loop_call(abandon, NULL);
}

static int fail_to_write(uint32_t disk, int err, struct reason *why)
{
	return reason_set(why, err, "cannot write to the store %s: %s", job.disk_paths[disk], strerror(-err));
}

static int lock_identity(uint32_t disk, struct reason *why)
{
	char *path = xasprintf("%s/" SUPERBLOCK_FILE, job.disk_paths[disk]);
	const int fd = open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600), err = fd < 0 ? -errno : 0;

	free(path);
	restore.identity_fds[disk] = fd;
	if (err)
		return fail_to_write(disk, err, why);
	if (fcntl(fd, F_OFD_SETLK, &(struct flock){ .l_type = F_WRLCK }) && (errno == EAGAIN || errno == EACCES))
		return reason_set(why, -EBUSY, "the store %s is in use", job.disk_paths[disk]);
	return 0;
}

static int make_scratch(struct reason *why)
{
	int err = 0;

	restore.has_scratch = true;
	folders_remove_inside(SCRATCH_FOLDER);
	for (uint32_t disk = 0; !err && disk < job.nr_disks; disk++) {
		char *path = scratch_path(disk);

		err = mkdir(path, 0700) ? fail_to_write(disk, -errno, why) : 0;
		free(path);
	}
	return err;
}

/* A disk that has been replaced is empty. */
static void make_bases(void)
{
	struct reason why;
	char *path;

	for (uint32_t disk = 0; disk < node.options.nr_stores; disk++) {
		if (node_path(OPTION_STORE, node.options.stores[disk], &path, &why))
			continue;
		mkdir(path, 0700);
		free(path);
	}
}

static int make_store(const json_t *order, struct reason *why)
{
	int err;

	make_bases();
	err = folder_choose_bases(NULL, why);
	if (err)
		return err;
	stores_remove_unfinished();
	restore.is_new = true;
	return folders_make(json_get_int(order, "started_ns"), MARK_REBUILDING, why);
}

static int take_store(struct reason *why)
{
	const int err = folder_choose_bases(NULL, why);

	return err ? err : stores_take(why);
}

/* The daemon that was given up may still hold the mount point and the store, if it is stopped. */
static int prepare_store(const json_t *order, struct reason *why)
{
	int err = node_end_daemon(true, why);

	if (!err)
		err = json_get_bool(order, "is_gone") ? make_store(order, why) : take_store(why);
	for (uint32_t disk = 0; !err && disk < job.nr_disks; disk++)
		err = lock_identity(disk, why);
	return err ? err : make_scratch(why);
}

/* The mount point may be a running node's, and --backing is whatever the job's stores say. */
static int describe_store(const json_t *order, struct reason *why)
{
	int err = node_learn(order, why);

	if (json_is_integer(json_object_get(order, "store_number")))
		node.store_number = (uint32_t)json_get_int(order, "store_number");
	if (!err)
		err = node_path(OPTION_MOUNT, node.options.text[OPTION_MOUNT], &job.mount_path, why);
	if (!err && !json_get_hex(order, "job_id", job.id, sizeof(job.id)))
		err = reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	job.backing_path = json_get_bytes(order, "backing");
	job.epoch = (uint32_t)json_get_int(order, "epoch");
	superblock_describe(0, true, &restore.superblock);
	restore.superblock.mirrored = true;
	restore.fetches = job.epoch != 0;
	return err;
}

static int do_open(const json_t *order, json_t *answer, struct reason *why)
{
	int err = describe_store(order, why);

	if (!err)
		err = restore.fetches ? prepare_store(order, why) : take_store(why);
	if (!err && json_get_bool(order, "lends"))
		err = lend_open(why);
	crash_point("rebuild-opened");
	job.timeout_ns = MAX(options_timeout_ns(&node.options), JOB_TIMEOUT_NS);
	return err ? err : node_listen(order, answer, why);
}

static void run_task(void *arg)
{
	(void)arg;
	restore.result = restore.task(&restore.cause);
	eventfd_write(restore.done_fd, 1);
}

static int spawn_task(void *arg)
{
	fiber_spawn(run_task, arg);
	return 0;
}

static int do_wait(const json_t *order, json_t *answer, struct reason *why)
{
	eventfd_t count;

	(void)order;
	if (!restore.task)
		return 0;
	if (wait_ready(restore.done_fd, POLLIN, monotonic_ns() + BUSY_NS))
		return json_object_set_new(answer, "busy", json_true());
	eventfd_read(restore.done_fd, &count);
	restore.task = NULL;
	*why = restore.cause;
	return restore.result;
}

static int begin_task(int (*task)(struct reason *why), json_t *answer, struct reason *why)
{
	if (!restore.fetches)
		return 0;
	if (restore.done_fd < 0 && (restore.done_fd = eventfd(0, EFD_CLOEXEC)) < 0)
		return reason_set(why, -errno, "cannot open a descriptor: %s", strerror(errno));
	restore.task = task;
	loop_call(spawn_task, NULL);
	return do_wait(NULL, answer, why);
}

static int fetch(struct reason *why)
{
	return fetch_copy(restore.lender, SCRATCH_FOLDER, why);
}

static int serve(void *why)
{
	int err;

	lend_define();
	lend_serve();
	err = rpc_start();
	return err ? reason_set(why, err, "cannot serve other nodes: %s", strerror(-err)) : 0;
}

static int do_fetch(const json_t *order, json_t *answer, struct reason *why)
{
	const json_t *table = json_object_get(order, "table");
	int err;

	job.self = (uint32_t)json_get_int(order, "index");
	job.nr_nodes = (uint32_t)json_array_size(table);
	restore.lender = (uint32_t)json_get_int(order, "lender");
	if (MAX(job.self, restore.lender) >= job.nr_nodes || !table_read(table) ||
	    !json_get_hex(order, "secret", job.secret, sizeof(job.secret)))
		return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
	err = loop_call(serve, why);
	return err ? err : begin_task(fetch, answer, why);
}

static bool make_no_room(uint64_t bytes)
{
	(void)bytes;
	return false;
}

static void ignore_growth(void)
{
}

static int flush_disks(struct reason *why)
{
	int err = 0;

	blocking_begin(BLOCKING_LONG);
	for (uint32_t disk = 0; !err && disk < job.nr_disks; disk++)
		if (syncfs(restore.identity_fds[disk]))
			err = fail_to_write(disk, -errno, why);
	blocking_end();
	return err;
}

static int load(struct reason *why)
{
	static const struct db_space space = { make_no_room, ignore_growth };
	char *scratch = scratch_path(0), *path = xasprintf("%s/" DATABASE_FILE, scratch);
	int err;

	/* All lending is over, and what the database may have outside its folder goes by the node's number. */
	job.self = restore.superblock.node;
	store_forget();
	err = db_open(path, &space, why);
	if (!err)
		err = restore_records(scratch, why);
	if (!err && (err = db_sync()))
		fail_to_write(0, err, why);
	db_close();
	free(path);
	free(scratch);
	crash_point("rebuild-loaded");
	return err ? err : flush_disks(why);
}

static int do_load(const json_t *order, json_t *answer, struct reason *why)
{
	(void)order;
	return begin_task(load, answer, why);
}

static int do_note(const json_t *order, json_t *answer, struct reason *why)
{
	const int err = lineage_record(job.store_path, json_object_get(order, "lineage"));

	(void)answer;
	crash_point("rebuild-noted");
	return err ? fail_to_write(0, err, why) : 0;
}

static int install_database(void)
{
	const int fd = open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int err = 0;

	if (fd < 0)
		return -errno;
	unlinkat(fd, SEAL_FILE, 0);
	unlinkat(fd, JOURNAL_FILE, 0);
	if (renameat(fd, SCRATCH_FOLDER "/" DATABASE_FILE, fd, DATABASE_FILE) || fsync(fd))
		err = -errno;
	close(fd);
	return err;
}

static int finish_store(struct reason *why)
{
	int err = install_database();

	if (err)
		return fail_to_write(0, err, why);
	crash_point("rebuild-installed");
	folders_remove_inside(SCRATCH_FOLDER);
	/* On a host that has been repaired, the lost node's mount may be there still. */
	if (restore.is_new)
		old_mount_note();
	restore.superblock.nr_disks = job.nr_disks;
	for (uint32_t disk = job.nr_disks; disk--;) {
		restore.superblock.disk = disk;
		err = superblock_write(restore.identity_fds[disk], &restore.superblock);
		if (err)
			return fail_to_write(disk, err, why);
	}
	crash_point("rebuild-identified");
	folders_mark(MARK_REBUILDING, false);
	restore.is_new = restore.has_scratch = false;
	err = folders_flush(why);
	crash_point("rebuild-finished");
	return err;
}

static int do_finish(const json_t *order, json_t *answer, struct reason *why)
{
	(void)order;
	json_object_set_new(answer, "finished", json_true());
	return restore.fetches ? finish_store(why) : 0;
}

int order_restore_here(const json_t *order, json_t *answer, struct reason *why)
{
	static const struct {
		const char *name;
		int (*run)(const json_t *order, json_t *answer, struct reason *why);
	} tasks[] = { { "open", do_open }, { "fetch", do_fetch },   { "load", do_load },
		      { "note", do_note }, { "finish", do_finish }, { "wait", do_wait } };

	restore.is_helper = true;
	for (size_t i = 0; i < ARRAY_SIZE(tasks); i++)
		if (strcmp(tasks[i].name, json_get_word(order, "do")) == 0)
			return tasks[i].run(order, answer, why);
	return reason_set(why, -EPROTO, "stagefsd did not understand stagectl");
}
