#include "fs/node/store.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/client/client.h"
#include "fs/db/db.h"
#include "fs/db/fallback.h"
#include "fs/db/journal.h"
#include "fs/meta/inode.h"
#include "fs/mirror/mirror.h"
#include "fs/mirror/restore.h"
#include "fs/node/identity.h"
#include "fs/storage/disk.h"
#include "fs/storage/flush.h"
#include "fs/storage/gaps.h"
#include "fs/storage/page_cache.h"
#include "fs/storage/reclaim.h"
#include "fs/storage/replicas.h"
#include "fs/storage/write_error.h"

/* Connections, store files and passthrough each take descriptors. */
static void raise_file_limit(void)
{
	struct rlimit files;

	if (getrlimit(RLIMIT_NOFILE, &files))
		return;
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
}

static int open_database(int dir_fd, const char *path, bool is_new, struct reason *why)
{
	static const struct db_space space = { replicas_shed, reclaim_on_db_growth };
	char *db_path = xasprintf("%s/meta.db", path);
	int err;

	/* An empty database in its place would show a kept store as a file system with nothing in it. */
	if (!is_new && faccessat(dir_fd, "meta.db", F_OK, 0))
		err = reason_set(why, -EUCLEAN, "the store %s is damaged: its database is missing", path);
	else
		err = db_open(db_path, &space, why);
	if (!err && job.stands_in)
		err = restore_records(job.copy_paths[0], why);
	free(db_path);
	return err;
}

static int open_contents(uint32_t disk, int dir_fd, const char *path, struct reason *why)
{
	bool is_new;
	int err = identity_take(disk, dir_fd, path, &is_new, why);

	if (!err && !disk)
		err = open_database(dir_fd, path, is_new, why);
	if (err)
		return err;
	/* What it holds may have been promised. If this fails, so does the next fsync. */
	if (!disk && !is_new)
		journal_sync();
	err = disk ? 0 : inode_start();
	if (!err)
		err = disk_open(disk, dir_fd);
	return err ? reason_set(why, err, "cannot set up the store %s: %s", path, strerror(-err)) : 0;
}

static int open_folder(uint32_t disk, const char *path, struct reason *why)
{
	int err, dir_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

	if (dir_fd < 0)
		return reason_set(why, -errno, "cannot open the store %s: %s", path, strerror(errno));
	err = open_contents(disk, dir_fd, path, why);
	close(dir_fd);
	return err;
}

int store_open(const char *path, struct reason *why)
{
	int err;

	if (sodium_init() < 0)
		return reason_set(why, -EIO, "cannot start libsodium");
	raise_file_limit();
	job_assign_homes();
	local_client = &client_for_storage;
	err = open_folder(0, path, why);
	for (uint32_t disk = 1; disk < job.nr_disks && !err; disk++)
		err = open_folder(disk, job.disk_paths[disk], why);
	if (!err)
		err = mirror_open(why);
	if (err)
		return err;
	return write_error_load() || gaps_load()
		       ? reason_set(why, -EIO, "cannot read the database of the store %s", path)
		       : 0;
}

static int flush_with(int (*flush_names)(void))
{
	int err = flush_all_objects(), names_err = flush_names();

	return err ? err : names_err;
}

int store_sync(void)
{
	return flush_with(journal_sync);
}

void store_freeze(void)
{
	db_close();
	mirror_stop();
}

int store_close(bool keep)
{
	int err;

	page_cache_stop();
	store_freeze();
	mirror_close(keep);
	if (!keep) {
		db_discard();
		return 0;
	}
	err = flush_with(db_sync);
	err = err ? err : identity_mark_stopped();
	if (!err)
		journal_remove();
	return err;
}

void store_forget(void)
{
	fallback_drop(job.id, job.self);
}

struct store_health store_health(void)
{
	struct store_health health = {
		.err = db_fault(),
		.names_in_memory = db_fault() && db_is_readable(),
		.names_unreadable = !db_is_readable(),
		.flawed_files = write_error_count(),
	};

	for (uint32_t disk = 0; disk < job.nr_disks && !health.err; disk++) {
		health.err = disk_fault(disk);
		health.disk = disk;
	}
	return health;
}
