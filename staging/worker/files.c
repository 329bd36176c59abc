/* Small files and links outside the mount, and every file's attributes. Each write, flush and close is checked. */
#include <fcntl.h>
#include <limits.h>
#include <linux/limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>
#include <xxhash.h>

#include "fs/job/paths.h"
#include "staging/worker/worker.h"

#define MOST_FLUSHES 32

int file_open(struct task *task, const struct item *item, int flags)
{
	int fd;

	flags |= O_CLOEXEC | O_NONBLOCK | O_NOCTTY | (task->request->flags & WITH_FOLLOW ? 0 : O_NOFOLLOW);
	fd = openat(task->dir_fd, request_name(task->request, item).text, flags);
	return fd < 0 ? -errno : fd;
}

static int stamp_name(const struct task *task, const char *name, struct stamp *stamp)
{
	int fd, err = stamp_now(task->dir_fd, name, stamp);
	char *path;

	if (err || !S_ISLNK(stamp->mode) || !(task->request->flags & WITH_FOLLOW))
		return err;
	*stamp = (struct stamp){ 0 };
	path = path_join(task->batch->dir[task->request->end].path, name);
	err = link_check(path);
	free(path);
	fd = err ? -1 : openat(task->dir_fd, name, O_PATH | O_CLOEXEC);
	if (fd < 0)
		return err ? err : -errno;
	return close_checked(fd, stamp_now(fd, "", stamp));
}

int file_stat(struct task *task, struct item *item)
{
	const struct request *request = task->request;
	struct stamp *stamp = &item->stamp[request->end];
	const int err = stamp_name(task, request_name(request, item).text, stamp);
	struct stat above;

	if (err)
		return err == -ENOENT && request->end == TARGET ? 0 : err;
	if (S_ISDIR(stamp->mode) && !fstat(task->dir_fd, &above) && above.st_dev != stamp->dev &&
	    mount_is_stagefs(stamp->dev))
		return -E_OURS;
	if (request->flags & WITH_SETTLING)
		stamp_settle(stamp);
	return 0;
}

static ssize_t list_xattrs(void *fd, char *names, size_t size)
{
	ssize_t len = flistxattr(*(int *)fd, names, size);

	return len < 0 ? -errno : len;
}

static ssize_t get_xattr(void *fd, const char *name, void *value, size_t size)
{
	ssize_t len = fgetxattr(*(int *)fd, name, value, size);

	return len < 0 ? -errno : len;
}

static int read_link(struct task *task, struct item *item)
{
	const struct stamp before = item->stamp[SOURCE];
	ssize_t len;
	int err;

	if (item->data_at + PATH_MAX > BLOCK_BYTES)
		return -E_NO_ROOM;
	stamp_settle(&before);
	len = readlinkat(task->dir_fd, item->name[SOURCE], task->buffer + item->data_at, PATH_MAX - 1);
	if (len < 0 && errno != EINVAL)
		return -errno;
	err = file_stat(task, item);
	if (err || len < 0 || !stamp_same(&before, &item->stamp[SOURCE], false))
		return err ? err : -E_CHANGED;
	task->buffer[item->data_at + len] = '\0';
	item->data_len = len + 1;
	task->request->data_out += item->data_len;
	return 0;
}

static int read_content(struct task *task, struct item *item, int fd)
{
	struct stamp *stamp = &item->stamp[SOURCE], after = { 0 };
	char *data = task->buffer + item->data_at;
	ssize_t got;
	int err = stamp_opened(fd, stamp);

	if (err || !S_ISREG(stamp->mode))
		return err ? err : -E_CHANGED;
	if (stamp->size > SMALL_BYTES ||
	    (stamp->used_bytes < stamp->size && (uint64_t)fd_seek(&fd, 0, SEEK_HOLE) < stamp->size))
		return -E_LARGE;
	if (item->data_at + stamp->size > BLOCK_BYTES)
		return -E_NO_ROOM;
	stamp_settle(stamp);
	got = io_now((struct io){ .kind = IO_READ, .fd = fd, .data = data, .len = stamp->size });
	err = got < 0 ? (int)got : stamp_now(fd, "", &after);
	if (err || (uint64_t)got != stamp->size || !stamp_same(stamp, &after, false))
		return err ? err : -E_CHANGED;
	item->data_len = got;
	if (task->request->flags & WITH_SUMS)
		item->sum = XXH3_64bits(data, got);
	return 0;
}

int file_read(struct task *task, struct item *item)
{
	const bool attrs_only = task->request->flags & WITH_ATTRS_ONLY;
	int fd, err;

	item->data_at = task->request->data_out;
	item->data_len = item->xattrs_len = 0;
	if (S_ISLNK(item->stamp[SOURCE].mode))
		return attrs_only ? 0 : read_link(task, item);
	fd = file_open(task, item, O_RDONLY);
	if (fd < 0)
		return fd;
	err = attrs_only ? 0 : read_content(task, item, fd);
	if (!err)
		err = xattrs_load(task->request, item, task->buffer,
				  &(struct xattr_source){ list_xattrs, get_xattr, &fd });
	close(fd);
	return err;
}

int tolerate_loss(struct task *task, int result, uint32_t lost)
{
	if (!result)
		return 0;
	if (errno != EOPNOTSUPP && errno != ENOSYS && errno != EPERM && errno != EACCES && errno != EINVAL &&
	    !(lost == LOST_XATTRS && (errno == E2BIG || errno == ERANGE || errno == ENOSPC)))
		return -errno;
	task->request->lost |= lost;
	return 0;
}

static bool has_xattr(int fd, const struct xattr *xattr)
{
	char *value = xmalloc(xattr->len + 1);
	bool has = fgetxattr(fd, xattr->name, value, xattr->len + 1) == (ssize_t)xattr->len &&
		   !memcmp(value, xattr->value, xattr->len);

	free(value);
	return has;
}

/* These take what the file is like `now`, and return how many changes they made. */
static int set_xattrs(struct task *task, const struct item *item, int fd, struct stamp *now)
{
	struct xattr xattr;
	int changes = 0;

	for (size_t done = 0; xattrs_next(item, task->buffer, &done, &xattr);) {
		int err;

		if (!(item->flags & ITEM_TEMP) && has_xattr(fd, &xattr))
			continue;
		if (!(now->mode & S_IWUSR) && !fchmod(fd, (now->mode & ALLPERMS) | S_IWUSR))
			now->mode |= S_IWUSR;
		err = tolerate_loss(task, fsetxattr(fd, xattr.name, xattr.value, xattr.len, 0), LOST_XATTRS);
		if (err)
			return err;
		changes++;
	}
	return changes;
}

static bool source_has_xattr(const struct task *task, const struct item *item, const char *name)
{
	struct xattr xattr;

	for (size_t done = 0; xattrs_next(item, task->buffer, &done, &xattr);)
		if (!strcmp(xattr.name, name))
			return true;
	return false;
}

static int prune_xattrs(struct task *task, const struct item *item, int fd, struct stamp *now)
{
	char *names = xmalloc(XATTR_LIST_MAX);
	const ssize_t len = flistxattr(fd, names, XATTR_LIST_MAX);
	int changes = 0, err = 0;

	for (const char *name = names; !err && name - names < len; name += strlen(name) + 1) {
		if (strncmp(name, "user.", strlen("user.")) != 0 || source_has_xattr(task, item, name))
			continue;
		if (!(now->mode & S_IWUSR) && !fchmod(fd, (now->mode & ALLPERMS) | S_IWUSR))
			now->mode |= S_IWUSR;
		err = tolerate_loss(task, fremovexattr(fd, name), LOST_XATTRS);
		changes++;
	}
	free(names);
	return err ? err : changes;
}

static int set_attrs(struct task *task, const struct item *item, int fd, struct stamp now)
{
	const struct stamp *source = &item->stamp[SOURCE];
	const struct timespec times[2] = { ns_to_timespec(source->atime_ns), ns_to_timespec(source->mtime_ns) };
	const int pruned =
		(item->flags & ITEM_ALL_OURS) && !(item->flags & ITEM_TEMP) ? prune_xattrs(task, item, fd, &now) : 0;
	int changes = pruned < 0 ? pruned : set_xattrs(task, item, fd, &now), err = MIN(changes, 0);
	uint32_t mode;

	changes += pruned;
	/* Only root can keep owners, and not everywhere; that is no failure. */
	if ((now.uid != source->uid || now.gid != source->gid) && geteuid() == 0 &&
	    !fchown(fd, source->uid, source->gid)) {
		now.uid = source->uid;
		now.gid = source->gid;
		now.mode &= ~(S_ISUID | S_ISGID);
		changes++;
	}
	mode = mode_to_keep(source, now.uid, now.gid);
	if (!err && (mode != (now.mode & ALLPERMS) || item->temp.ino)) {
		err = tolerate_loss(task, fchmod(fd, mode), LOST_MODES);
		changes++;
	}
	if (!err && now.mtime_ns != source->mtime_ns) {
		err = tolerate_loss(task, futimens(fd, times), LOST_TIMES);
		changes++;
	}
	return err ? err : changes;
}

static int set_link_attrs(struct task *task, const struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];
	const struct timespec times[2] = { ns_to_timespec(source->atime_ns), ns_to_timespec(source->mtime_ns) };
	const struct name name = request_name(task->request, item);

	if (geteuid() == 0 && fchownat(task->dir_fd, name.text, source->uid, source->gid, AT_SYMLINK_NOFOLLOW) &&
	    errno == EIO)
		return -EIO;
	return tolerate_loss(task, utimensat(task->dir_fd, name.text, times, AT_SYMLINK_NOFOLLOW), LOST_TIMES);
}

int file_set_attrs(struct task *task, struct item *item)
{
	const bool is_dir = S_ISDIR(item->stamp[SOURCE].mode), unfinished = item->flags & ITEM_TEMP && item->temp.ino;
	struct stamp *now = &item->stamp[TARGET];
	int fd, changes, err;

	if (S_ISLNK(item->stamp[SOURCE].mode))
		return now->mtime_ns == item->stamp[SOURCE].mtime_ns ? 0 : set_link_attrs(task, item);
	fd = file_open(task, item, unfinished ? O_WRONLY : O_RDONLY);
	if (fd == -EACCES && !unfinished) {
		task->request->lost |= LOST_MODES;
		return 0;
	}
	if (fd < 0)
		return fd;
	err = unfinished ? temp_finish(fd, item->stamp[SOURCE].size, &item->temp) : 0;
	if (!err)
		err = stamp_opened(fd, now);
	changes = err ? err : set_attrs(task, item, fd, *now);
	err = MIN(changes, 0);
	if (changes > 0 && !flush_later(task) && fsync(fd) && !(is_dir && errno == EINVAL))
		err = -errno;
	if (changes > 0 && !err)
		err = stamp_opened(fd, now);
	return close_checked(fd, err);
}

static int create_temp(struct task *task, struct item *item, mode_t mode)
{
	const int fd =
		temp_create(task->dir_fd, temp_name(job_tag(task->request->job_id), item->name[TARGET]).text, mode);

	item->temp = (struct temp_mark){ 0 };
	item->flags |= fd < 0 ? 0 : ITEM_TEMP;
	return fd;
}

static int write_link(struct task *task, struct item *item)
{
	const struct name temp = temp_name(job_tag(task->request->job_id), item->name[TARGET]);
	const char *text = task->buffer + item->data_at;

	if (!item->data_len || text[item->data_len - 1])
		return -EPROTO;
	if (symlinkat(text, task->dir_fd, temp.text) &&
	    (errno != EEXIST || unlinkat(task->dir_fd, temp.text, 0) || symlinkat(text, task->dir_fd, temp.text)))
		return errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS ? -E_CANNOT_KEEP : -errno;
	item->flags |= ITEM_TEMP;
	return set_link_attrs(task, item);
}

/* Returns the open file. */
static int write_file(struct task *task, struct item *item)
{
	/* The final mode from the start saves a system call, unless the file is to change hands. */
	const mode_t mode = item->stamp[SOURCE].gid == getegid() ? item->stamp[SOURCE].mode & ACCESSPERMS : 0;
	int fd = create_temp(task, item, mode | TEMP_MODE), err;
	struct stamp now = { 0 };
	ssize_t put;

	if (fd < 0)
		return fd;
	put = io_now(
		(struct io){ .kind = IO_WRITE, .fd = fd, .data = task->buffer + item->data_at, .len = item->data_len });
	err = put < 0 ? (int)put : stamp_opened(fd, &now);
	/* A network file system may still move the time, as it writes the data back, unless the time was set. */
	now.mtime_ns = ~item->stamp[SOURCE].mtime_ns;
	if (!err)
		err = set_attrs(task, item, fd, now);
	return err < 0 ? close_checked(fd, err) : fd;
}

static void flush_and_close(struct io *flushes, struct item **items, size_t count)
{
	io_run(flushes, count);
	for (size_t i = 0; i < count; i++)
		items[i]->err = close_checked(flushes[i].fd, (int)flushes[i].result);
}

int files_write(struct task *task)
{
	const size_t most = MIN(worker_limits.flushes_per_lane, MOST_FLUSHES);
	const bool later = flush_later(task);
	struct item *items[MOST_FLUSHES];
	struct io flushes[MOST_FLUSHES];
	size_t count = 0;

	batch_for_each(item, task->batch) {
		int fd;

		if (item->err)
			continue;
		if (S_ISLNK(item->stamp[SOURCE].mode)) {
			item->err = write_link(task, item);
			continue;
		}
		fd = write_file(task, item);
		if (fd < 0 || later) {
			item->err = fd < 0 ? fd : close_checked(fd, 0);
			continue;
		}
		flushes[count] = (struct io){ .kind = IO_FLUSH, .fd = fd };
		items[count++] = item;
		if (count == most) {
			flush_and_close(flushes, items, count);
			count = 0;
		}
	}
	flush_and_close(flushes, items, count);
	return 0;
}

/* Opens a file of ours that may have a mode which shuts even its owner out. */
static int open_own(struct task *task, const struct item *item, int flags)
{
	const struct name name = request_name(task->request, item);
	int fd = file_open(task, item, flags);
	struct stat st;

	if (fd != -EACCES || !(item->flags & ITEM_TEMP) || fstatat(task->dir_fd, name.text, &st, AT_SYMLINK_NOFOLLOW) ||
	    !S_ISREG(st.st_mode) || chmod_no_link(task->dir_fd, name.text, TEMP_MODE))
		return fd;
	fd = file_open(task, item, flags);
	if (fd >= 0 && (fchmod(fd, st.st_mode & ALLPERMS) || fsync(fd)))
		return close_checked(fd, -errno);
	return fd;
}

int file_verify(struct task *task, struct item *item)
{
	const size_t len = item->stamp[SOURCE].size;
	ssize_t got = -1;
	int fd;

	if (!S_ISREG(item->stamp[SOURCE].mode) || (item->flags & (ITEM_IN_PIECES | ITEM_OTHER_NAME)))
		return 0;
	fd = open_own(task, item, O_RDONLY);
	if (fd < 0)
		return fd;
	posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
	if (!fcntl(fd, F_SETFL, O_DIRECT))
		got = pread(fd, task->buffer, MIN(roundup(len + 1, DIRECT_ALIGN), BLOCK_BYTES), 0);
	if (got != (ssize_t)len && !fcntl(fd, F_SETFL, 0))
		got = io_now((struct io){
			.kind = IO_READ, .fd = fd, .data = task->buffer, .len = MIN(len + 1, BLOCK_BYTES) });
	close(fd);
	if (got < 0)
		return (int)got;
	return (size_t)got == len && XXH3_64bits(task->buffer, len) == item->sum ? 0 : -E_MISMATCH;
}

static int resume_temp(struct task *task, struct item *item)
{
	const uint32_t flags = task->request->flags;
	const uint64_t size = item->stamp[SOURCE].size, ino = item->stamp[TARGET].ino;
	struct stamp *found = &item->stamp[TARGET];
	int fd, err;

	item->flags |= ITEM_TEMP;
	fd = open_own(task, item, O_WRONLY);
	if (fd < 0)
		return fd;
	err = stamp_opened(fd, found);
	if (!err &&
	    (found->nlink != 1 || (!(flags & WITH_ANY_STAMP) && (found->ino != ino || !temp_fits(found, size)))))
		err = -ENOENT;
	if (!err)
		err = temp_check(fd, found, &item->temp);
	if (!err)
		err = flags & WITH_FINISH ? temp_finish(fd, size, &item->temp) : temp_resize(fd, size, &item->temp);
	if (!err && (found->mode & ALLPERMS) != TEMP_MODE)
		err = tolerate_loss(task, fchmod(fd, TEMP_MODE), LOST_MODES);
	return close_checked(fd, err);
}

int file_create(struct task *task, struct item *item)
{
	int fd, err;

	if (task->request->flags & WITH_RESUME)
		return resume_temp(task, item);
	fd = create_temp(task, item, TEMP_MODE);
	if (fd < 0)
		return fd;
	err = temp_resize(fd, item->stamp[SOURCE].size, &item->temp);
	return close_checked(fd, err ? err : stamp_opened(fd, &item->stamp[TARGET]));
}
