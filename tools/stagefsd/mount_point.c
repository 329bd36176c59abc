#include "tools/stagefsd/mount_point.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/base/paths.h"
#include "fs/base/table.h"
#include "fs/cluster/launcher.h"
#include "fs/control/mounts.h"
#include "fs/control/namespace.h"
#include "staging/common/path.h"
#include "tools/stagefsd/node.h"

#define TURN_NS (5 * NS_PER_S)
#define TURN_POLL_US 1000
#define RANGE_BYTES ((off_t)1 << 24)

static int use_fd = -1;

static json_t *identity_of(const struct stat *info)
{
	char *text = xasprintf("%s:%llx:%llx", boot_id(), (unsigned long long)info->st_dev,
			       (unsigned long long)info->st_ino);
	json_t *identity = json_bytes(text);

	free(text);
	return identity;
}

json_t *namespace_identity(const char *kind)
{
	char *path = xasprintf("/proc/self/ns/%s", kind);
	struct stat info;

	if (stat(path, &info) != 0)
		memset(&info, 0, sizeof(info));
	free(path);
	return identity_of(&info);
}

static int make_one(const char *path, json_t *made)
{
	struct stat info;

	if (stat(path, &info) == 0)
		return S_ISDIR(info.st_mode) ? 0 : -ENOTDIR;
	/* On a shared file system, another node may have been quicker. */
	if (mkdir(path, 0777) != 0)
		return errno == EEXIST ? 0 : -errno;
	if (made && lstat(path, &info) == 0)
		json_array_append_new(made, identity_of(&info));
	return 0;
}

/* Each is checked once it exists, since another user may have been quicker. `made` is NULL for the log. */
static int make_directories(const char *path, json_t *made, const char *option, struct reason *why)
{
	char *part = xstrdup(path);
	int err = 0;

	for (size_t end = 0; !err && path[end];) {
		int failed;

		part[end] = '/';
		end += 1 + strcspn(path + end + 1, "/");
		part[end] = '\0';
		failed = make_one(part, made);
		err = path_check_planted(part, option, why);
		if (!err && failed)
			err = reason_set(why, failed, "cannot %s %s: %s; choose another --%s",
					 made ? "make the mount point" : "write the log in", path, strerror(-failed),
					 option);
	}
	free(part);
	return err;
}

static bool was_made(const char *path, const json_t *made)
{
	json_t *identity, *item;
	bool found = false;
	struct stat info;
	size_t i;

	if (lstat(path, &info) != 0)
		return false;
	identity = identity_of(&info);
	json_array_foreach(made, i, item)
		found |= json_equal(item, identity);
	json_decref(identity);
	return found;
}

void remove_made(const char *path, const json_t *made)
{
	char *part = xstrdup(path);

	for (char *slash; (slash = strrchr(part, '/')); *slash = '\0') {
		if (was_made(part, made))
			rmdir(part);
		if (access(part, F_OK) == 0)
			break;
	}
	free(part);
}

/*
 * Daemons lock bytes of /dev/fuse: all can open that, and no other host shares it. Each name has a range, whose first
 * byte is for taking turns. Each job that occupies the mount point holds one of the others.
 */
static off_t range_of(const char *name)
{
	return (off_t)(table_hash(path_hash(name), (uint64_t)namespace_inode("mnt")) >> 2) & -RANGE_BYTES;
}

static off_t our_byte(const char *path)
{
	return range_of(path) + 2 + (off_t)(path_hash(node.tag.text) % (RANGE_BYTES - 3));
}

/*
 * Mounts stack, and only the topmost can be unmounted, whoever's it is. So daemons take turns between looking at a
 * mount point and mounting or unmounting there. Since anyone could hold the lock for ever, we go on without it after a
 * while.
 */
int lock_mount_point(const char *path)
{
	const int64_t deadline_ns = awake_ns() + TURN_NS;
	const int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	const struct flock turn = { .l_type = F_WRLCK, .l_start = range_of(path), .l_len = 1 };

	while (fcntl(fd, F_OFD_SETLK, &turn) != 0 && errno == EAGAIN && time_left_ns(deadline_ns))
		usleep(TURN_POLL_US);
	return fd;
}

/* A lock of another shape is not a daemon's, and must not keep every job of the host from starting. */
static bool is_locked(int fd, off_t start, off_t end)
{
	struct flock range = { .l_type = F_WRLCK, .l_start = start, .l_len = end - start };

	return fcntl(fd, F_OFD_GETLK, &range) == 0 && range.l_type == F_RDLCK && range.l_len == 1;
}

bool mount_point_is_occupied(const char *path)
{
	int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	const bool occupied = is_locked(fd, range_of(path) + 1, our_byte(path)) ||
			      is_locked(fd, our_byte(path) + 1, range_of(path) + RANGE_BYTES);

	close_once(&fd);
	return occupied;
}

static int occupy(const char *path, struct reason *why)
{
	if (mount_point_is_occupied(path))
		return reason_set(why, -EBUSY,
				  "the mount point %s is busy: another job is using it; choose another --mount", path);
	use_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	fcntl(use_fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK, .l_start = our_byte(path), .l_len = 1 });
	return 0;
}

void mount_point_vacate(void)
{
	close_once(&use_fd);
}

/* Returns 1 if it has cleared a dead mount, 0 if nothing is in the way, or -errno. */
static int clear_one(const char *path, struct reason *why)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, path);
	bool exact = entry && strcmp(entry->path, path) == 0;
	int result = 0;

	if (!entry || !entry->is_stagefs) {
		if (exact && strcmp(entry->type, "autofs") != 0)
			result = reason_set(why, -EBUSY,
					    "the mount point %s is busy: a file system of type %s is mounted there; "
					    "unmount it, or choose another --mount",
					    path, entry->type);
	} else if (entry->daemon.uid != geteuid()) {
		result = reason_set(
			why, -EBUSY,
			"the mount point %s is busy: another user's job is mounted at %s; choose another --mount", path,
			entry->path);
	} else if (!exact) {
		result = reason_set(why, -EBUSY,
				    "the mount point %s is inside the StageFS mount %s; choose another --mount", path,
				    entry->path);
	} else if (!mount_is_dead(entry)) {
		result = reason_set(why, -EBUSY,
				    "the mount point %s is busy: a running job is already mounted there; stop it with "
				    "'stagectl down', or choose another --mount",
				    path);
	} else {
		result = mount_detach(path, why);
		result = result ? result : 1;
	}
	mounts_free(&table);
	return result;
}

static int check_empty(const char *path, struct reason *why)
{
	DIR *listing = opendir(path);
	const struct dirent *entry;
	int err = 0;

	if (!listing)
		return reason_set(why, -errno, "cannot read the mount point %s: %s; choose another --mount", path,
				  strerror(errno));
	while (!err && (entry = readdir(listing)))
		if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
			err = reason_set(why, -ENOTEMPTY,
					 "the mount point %s is not empty, and a mount would hide '%s'; empty it, or "
					 "choose another --mount",
					 path, entry->d_name);
	closedir(listing);
	return err;
}

int mount_point_prepare(const char *path, json_t *made, struct reason *why)
{
	int lock_fd = lock_mount_point(path), err;
	struct stat info;

	do
		err = clear_one(path, why);
	while (err > 0);
	if (!err)
		err = occupy(path, why);
	close_once(&lock_fd);
	if (err)
		return err;
	if (stat(path, &info) == 0 && !S_ISDIR(info.st_mode))
		return reason_set(why, -ENOTDIR,
				  "the mount point %s is a file, not a directory; choose another --mount", path);
	err = make_directories(path, made, "mount", why);
	if (err)
		return err;
	if (access(path, W_OK | X_OK) != 0 && errno != EROFS)
		return reason_set(why, -errno, "cannot write to the mount point %s: %s; choose a --mount of your own",
				  path, strerror(errno));
	return check_empty(path, why);
}

int mount_point_check_free(const char *path, struct reason *why)
{
	struct mount_table table = mounts_read();
	const struct mount_entry *entry = mounts_find(&table, path);
	const bool taken = entry && entry->is_stagefs;

	mounts_free(&table);
	return taken ? reason_set(
			       why, -EBUSY,
			       "the mount point %s is busy: another job has just mounted there; choose another --mount",
			       path)
		     : 0;
}

int log_to(const char *directory, const char *name, struct reason *why)
{
	int fd, err = make_directories(directory, NULL, "log", why);
	struct stat info;
	char *path;

	if (err)
		return err;
	path = xasprintf("%s/%s", directory, name);
	/* The directory may be open to others, who could plant a link or a FIFO under a name that they can guess. */
	fd = open(path, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
	if (fd < 0 || fstat(fd, &info) != 0)
		err = -errno;
	else if (!S_ISREG(info.st_mode) || info.st_nlink != 1 || info.st_uid != geteuid())
		err = -EEXIST;
	if (err)
		reason_set(why, err, "cannot write the log %s: %s; choose another --log", path, strerror(-err));
	else
		dup2(fd, STDERR_FILENO);
	if (fd >= 0)
		close(fd);
	free(path);
	return err;
}
