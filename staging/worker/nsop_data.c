/* Reading and changing a file in a backing directory where it is, a block at a time. */
#include <fcntl.h>
#include <unistd.h>

#include "staging/worker/nsop_run.h"

static bool is_expected(const struct nsop *op, const struct stamp *found)
{
	return S_ISREG(found->mode) && found->uid == op->target.uid &&
	       (stamp_unchanged(&op->target, found) ||
		(op->flags & NSOP_MAY_GROW && stamp_extends(found, &op->target)));
}

/* Leaves what it has found in `source`. */
static int open_expected(struct nsop *op, const struct op_path *to, int flags)
{
	int err, fd = to->dir_fd;

	if (fd >= 0 && (fd = openat(fd, to->name, flags | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)) < 0)
		fd = -errno;
	if (fd < 0)
		return fd == -ENOENT || fd == -ENOTDIR || fd == -ELOOP || fd == -EISDIR || fd == -ENXIO ? -E_CHANGED
													: fd;
	err = stamp_now(fd, "", &op->source);
	if (!err && !is_expected(op, &op->source))
		err = -E_CHANGED;
	if (!err)
		err = or_errno(fcntl(fd, F_SETFL, flags & O_APPEND));
	return err ? close_checked(fd, err) : fd;
}

int nsop_read(struct task *task, struct nsop *op, const struct op_path *to)
{
	int fd = open_expected(op, to, O_RDONLY), err;
	int64_t got;

	if (fd < 0)
		return fd;
	if (op->data_len) {
		got = io_now((struct io){ IO_READ, fd, task->buffer + op->data_at, op->data_len, op->offset, 0 });
		op->data_len = (uint32_t)MAX(got, 0);
	} else {
		got = fd_seek(&fd, op->offset, SEEK_DATA);
		op->offset = got < 0 ? NO_MORE_DATA : (uint64_t)got;
	}
	err = got < 0 && got != -ENXIO ? (int)got : stamp_now(fd, "", &op->result);
	return close_checked(fd, err || is_expected(op, &op->result) ? err : -E_CHANGED);
}

/* A part of a record is worse than none. What someone else has appended meanwhile stays. */
static void take_back(const struct nsop *op, int fd)
{
	struct stamp now;

	if (!(op->flags & NSOP_MAY_GROW) && !stamp_now(fd, "", &now) && now.size > op->source.size &&
	    now.size <= op->source.size + op->data_len && !ftruncate(fd, (off_t)op->source.size))
		fsync(fd);
}

static int open_new(const struct op_path *to)
{
	int fd = to->dir_fd, err;

	if (fd >= 0 && (fd = openat(fd, to->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR)) < 0)
		fd = -errno;
	err = fd < 0 ? 0 : dir_flush(to->dir_fd);
	return err ? close_checked(fd, err) : fd;
}

int nsop_write(struct task *task, struct nsop *op, const struct op_path *to)
{
	const int fd = op->flags & NSOP_MAKES
			       ? open_new(to)
			       : open_expected(op, to, O_WRONLY | (op->flags & NSOP_APPEND ? O_APPEND : 0));
	ssize_t put;
	int err;

	if (fd < 0)
		return fd;
	put = op->data_len
		      ? io_now((struct io){ IO_WRITE, fd, task->buffer + op->data_at, op->data_len, op->offset, 0 })
		      : or_errno(ftruncate(fd, (off_t)op->offset));
	err = put < 0 ? (int)put : op->flags & NSOP_NO_FLUSH ? 0 : or_errno(fsync(fd));
	if (err && op->flags & NSOP_APPEND)
		take_back(op, fd);
	if (stamp_now(fd, "", &op->result) && !err)
		err = -EIO;
	return close_checked(fd, err);
}

uint32_t nsop_probe(const struct op_path *to, const struct stamp *found)
{
	const uint32_t writable =
		found->uid == geteuid() || !faccessat(to->dir_fd, to->name, W_OK, 0) ? NSOP_WRITABLE : 0;
	struct stat dir;

	/* Write-back opens up a directory of our own. */
	if (!geteuid() || fstat(to->dir_fd, &dir) || dir.st_uid == geteuid())
		return writable;
	if (faccessat(to->dir_fd, ".", W_OK, 0) && errno == EACCES)
		return writable | NSOP_FIXED | NSOP_CLOSED_DIR;
	return writable | (dir.st_mode & S_ISVTX && found->uid != geteuid() ? NSOP_FIXED : 0);
}
