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

static int read_identity(int fd, const char *path, struct label *label, struct reason *why)
{
	int err = label_read(fd, path, label, why);

	if (!err && label_is_unclean(label))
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

int store_identify(const char *path, struct store_identity *identity, struct reason *why)
{
	struct flock probe = { .l_type = F_RDLCK };
	char *name = xasprintf("%s/" LABEL_FILE, path);
	int fd = open(name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC), err = -errno;
	struct label label;

	free(name);
	*identity = (struct store_identity){ 0 };
	if (fd < 0 && err == -ENOENT && has_data(path))
		return reason_set(why, -EUCLEAN,
				  "the store %s is damaged: its identity file is missing; " RESCUE_ADVICE, path);
	if (fd < 0)
		return reason_set(why, err, "cannot open the store %s: %s", path, strerror(-err));
	identity->in_use = !fcntl(fd, F_OFD_GETLK, &probe) && probe.l_type != F_UNLCK;
	err = read_identity(fd, path, &label, why);
	close(fd);
	memcpy(identity->job_id, label.job_id, JOB_ID_BYTES);
	identity->node = label.node;
	identity->nr_nodes = label.nr_nodes;
	identity->disk = label.disk;
	identity->nr_disks = label.nr_disks;
	return err;
}

static void describe(uint32_t disk, bool stopped, struct label *label)
{
	*label = (struct label){
		.node = job.self, .nr_nodes = job.nr_nodes, .disk = disk, .nr_disks = job.nr_disks, .stopped = stopped
	};
	memcpy(label->job_id, job.id, JOB_ID_BYTES);
	label_set_boot(label);
	snprintf(label->backing, sizeof(label->backing), "%s", job.backing_path ? job.backing_path : "");
}

static int write_identity(uint32_t disk, bool stopped)
{
	char text[LABEL_MAX_BYTES];
	struct label label;
	ssize_t written;
	size_t len;

	describe(disk, stopped, &label);
	len = label_print(&label, text);
	written = pwrite(identity_fds[disk], text, len, 0);
	if (written < 0)
		return -errno;
	return (size_t)written == len ? 0 : -ENOSPC;
}

static int write_and_flush(uint32_t disk, bool stopped)
{
	int err = write_identity(disk, stopped);

	return err || !fdatasync(identity_fds[disk]) ? err : -errno;
}

static int check_backing(const struct label *label, const char *path, struct reason *why)
{
	if (!*label->backing && job.backing_path)
		return reason_set(why, -EINVAL, "the store %s is of a job without --backing; resume it without", path);
	if (*label->backing && (!job.backing_path || strcmp(label->backing, job.backing_path) != 0))
		return reason_set(why, -EINVAL, "the store %s is a cache of %s; resume it with that as --backing", path,
				  label->backing);
	return 0;
}

/* Before LMDB sees the file. */
static int check_database(int dir_fd, const char *path, const struct label *label, struct reason *why)
{
	int err;

	loop_leave(LEAVE_LONG);
	err = store_scan(dir_fd, path, label, &(struct scan_sink){ 0 }, why);
	loop_enter();
	return advise_rescue(why, err);
}

static int check_kept(uint32_t disk, int dir_fd, const char *path, struct reason *why)
{
	struct label label;
	int err = read_identity(identity_fds[disk], path, &label, why);

	if (err)
		return err;
	if (memcmp(label.job_id, job.id, JOB_ID_BYTES) != 0 || label.node != job.self ||
	    label.nr_nodes != job.nr_nodes || label.disk != disk || label.nr_disks != job.nr_disks)
		return reason_set(why, -EINVAL,
				  "the store %s belongs to another job, node or disk, or its identity file is damaged",
				  path);
	err = check_backing(&label, path, why);
	return err || disk ? err : check_database(dir_fd, path, &label, why);
}

int identity_take(uint32_t disk, int dir_fd, const char *path, bool *is_new, struct reason *why)
{
	const int flags = O_RDWR | O_NOFOLLOW | O_CLOEXEC;
	struct flock whole = { .l_type = F_WRLCK };
	int err;

	identity_fds[disk] = openat(dir_fd, LABEL_FILE, flags | O_CREAT | O_EXCL, 0600);
	*is_new = identity_fds[disk] >= 0;
	if (!*is_new && errno == EEXIST)
		identity_fds[disk] = openat(dir_fd, LABEL_FILE, flags);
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
	struct label label;
	int dir_fd, err;

	describe(0, true, &label);
	loop_leave(LEAVE_LONG);
	dir_fd = open(job.store_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	err = dir_fd < 0 ? -errno : store_seal(dir_fd, &label);
	if (dir_fd >= 0)
		close(dir_fd);
	loop_enter();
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
