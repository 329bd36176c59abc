#include "fs/node/identity.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/log.h"
#include "fs/fsck/scan.h"
#include "fs/fsck/seal.h"
#include "fs/loop/loop.h"

#define RESCUE_ADVICE "it is left untouched, and 'stagectl rescue' copies out what it still holds"

static int identity_fds[JOB_MAX_DISKS];

static int advise_rescue(struct reason *why, int err)
{
	const struct reason cause = *why;

	return err == -EUCLEAN ? reason_set(why, err, "%s; " RESCUE_ADVICE, cause.text) : err;
}

static int read_identity(int fd, const char *path, struct superblock *superblock, struct reason *why)
{
	int err = superblock_read(fd, path, superblock, why);

	if (!err && superblock_is_unclean(superblock))
		err = reason_set(why, -EUCLEAN,
				 "the store %s was in use when its machine went down, so it may be damaged", path);
	return advise_rescue(why, err);
}

/* The data folder is made after the identity file. */
static bool has_data(const char *path)
{
	char *name = xasprintf("%s/data", path);
	bool found = !access(name, F_OK);

	free(name);
	return found;
}

int store_identify(const char *path, struct superblock *superblock, bool *in_use, struct reason *why)
{
	struct flock probe = { .l_type = F_RDLCK };
	char *name = xasprintf("%s/" SUPERBLOCK_FILE, path);
	int fd = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), err = -errno;

	free(name);
	*in_use = false;
	if (fd < 0 && err == -ENOENT && has_data(path))
		return reason_set(why, -EUCLEAN,
				  "the store %s is damaged: its identity file is missing; " RESCUE_ADVICE, path);
	if (fd < 0)
		return reason_set(why, err, "cannot open the store %s: %s", path, strerror(-err));
	*in_use = !fcntl(fd, F_OFD_GETLK, &probe) && probe.l_type != F_UNLCK;
	err = read_identity(fd, path, superblock, why);
	close(fd);
	return err;
}

static int write_and_flush(uint32_t disk, bool stopped)
{
	struct superblock superblock;

	superblock_describe(disk, stopped, &superblock);
	return superblock_write(identity_fds[disk], &superblock);
}

/* The store decides, unless the option was given. */
static int take_copies(const struct superblock *superblock, const char *path, struct reason *why)
{
	const uint32_t copies = superblock->mirrored ? 2 : 1;

	if (job.copies && job.copies != copies)
		return reason_set(why, -EINVAL, "the store %s is of a job with --copies %u; resume it with that", path,
				  copies);
	job.copies = copies;
	job.epoch = MAX(job.epoch, superblock->epoch);
	return 0;
}

static int check_backing(const struct superblock *superblock, const char *path, struct reason *why)
{
	if (!*superblock->backing && job.backing_path)
		return reason_set(why, -EINVAL, "the store %s is of a job without --backing; resume it without", path);
	if (*superblock->backing && (!job.backing_path || strcmp(superblock->backing, job.backing_path) != 0))
		return reason_set(why, -EINVAL, "the store %s is a cache of %s; resume it with that as --backing", path,
				  superblock->backing);
	return 0;
}

/* Before LMDB sees the file. */
static int check_database(int dir_fd, const char *path, const struct superblock *superblock, struct reason *why)
{
	int err;

	blocking_begin(BLOCKING_LONG);
	err = store_scan(dir_fd, path, superblock, &(struct scan_sink){ 0 }, why);
	blocking_end();
	return advise_rescue(why, err);
}

static int check_kept(uint32_t disk, int dir_fd, const char *path, struct reason *why)
{
	struct superblock superblock;
	int err = read_identity(identity_fds[disk], path, &superblock, why);

	if (err)
		return err;
	if (memcmp(superblock.job_id, job.id, JOB_ID_BYTES) != 0 || superblock.node != job.self ||
	    superblock.nr_nodes != job.nr_nodes || superblock.disk != disk || superblock.nr_disks != job.nr_disks ||
	    superblock.is_second)
		return reason_set(why, -EINVAL,
				  "the store %s belongs to another job, node or disk, or its identity file is damaged",
				  path);
	err = check_backing(&superblock, path, why);
	err = err ? err : take_copies(&superblock, path, why);
	return err || disk ? err : check_database(dir_fd, path, &superblock, why);
}

int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why)
{
	const int flags = O_RDWR | O_NOFOLLOW | O_CLOEXEC;
	struct flock whole = { .l_type = F_WRLCK };
	int err;

	identity_fds[disk] = openat(dir_fd, SUPERBLOCK_FILE, flags | O_CREAT | O_EXCL, 0600);
	*is_new = identity_fds[disk] >= 0;
	if (!*is_new && errno == EEXIST)
		identity_fds[disk] = openat(dir_fd, SUPERBLOCK_FILE, flags);
	if (identity_fds[disk] < 0)
		return reason_set(why, -errno, "cannot open the store %s: %s%s", path, strerror(errno),
				  errno == EROFS || errno == EIO ? "; " RESCUE_ADVICE : "");
	/* Some network file systems have no locks; a store works there all the same. */
	if (fcntl(identity_fds[disk], F_OFD_SETLK, &whole) && (errno == EAGAIN || errno == EACCES))
		return reason_set(why, -EBUSY, "the store %s is in use by a running job", path);
	err = *is_new ? 0 : check_kept(disk, dir_fd, path, why);
	if (err)
		return err;
	/* A rescue needs it after a power cut, and a kept store must stop calling itself clean before it changes. */
	err = write_and_flush(disk, false);
	if (!err && !*is_new)
		unlinkat(dir_fd, SEAL_FILE, 0);
	return err ? reason_set(why, err, "cannot write to the store %s: %s", path, strerror(-err)) : 0;
}

static void seal(void)
{
	struct superblock superblock;
	int dir_fd, err;

	superblock_describe(0, true, &superblock);
	blocking_begin(BLOCKING_LONG);
	dir_fd = open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	err = dir_fd < 0 ? -errno : store_seal(dir_fd, &superblock);
	if (dir_fd >= 0)
		close(dir_fd);
	blocking_end();
	if (err)
		log_warning("the store is kept without a seal: %s", strerror(-err));
}

int identity_mark_stopped(void)
{
	int err = 0;

	seal();
	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		err = write_and_flush(disk, true);
	/* `down` returns before the process has ended, and the next command may want the store at once. */
	for (uint32_t disk = 0; disk < job.nr_disks && !err; disk++)
		fcntl(identity_fds[disk], F_OFD_SETLK, &(struct flock){ .l_type = F_UNLCK });
	return err;
}
