/* Small files and links outside the mount, and every file's attributes. Each write, flush and close is checked. */
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "fs/base/paths.h"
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

	if (err)
		return err == -ENOENT && request->end == TARGET ? 0 : err;
	if (S_ISDIR(stamp->mode) && dir_is_stagefs_mount(task->dir_fd, stamp))
		return -E_OURS;
	if (request->flags & WITH_SETTLING)
		stamp_settle(stamp);
	return 0;
}

int symlink_read(struct task *task, struct named link, uint32_t at, uint32_t *len)
{
	ssize_t got;

	if (at + PATH_MAX > BLOCK_BYTES)
		return -E_NO_ROOM;
	got = readlinkat(link.dir_fd, link.name, task->buffer + at, PATH_MAX - 1);
	if (got < 0)
		return -errno;
	task->buffer[at + got] = '\0';
	*len = got + 1;
	return 0;
}

static int read_link(struct task *task, struct item *item)
{
	const struct stamp before = item->stamp[SOURCE];
	uint32_t len = 0;
	int err;

	stamp_settle(&before);
	err = symlink_read(task, (struct named){ task->dir_fd, item->name[SOURCE] }, item->data_at, &len);
	if (err && err != -EINVAL)
		return err;
	err = file_stat(task, item);
	if (err || !len || !stamp_same(&before, &item->stamp[SOURCE], false))
		return err ? err : -E_CHANGED;
	item->data_len = len;
	task->request->data_out += len;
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

/* From here on the mode is the one that is safe without the ACL, wherever that may not follow. */
static int read_xattrs(struct task *task, struct item *item, int fd)
{
	struct held_file file = { .fd = fd, .is_open = true };
	const struct xattr_source source = acl_and_xattrs_of(&file);
	const int err = xattrs_load(task->request, item, task->buffer, &source);
	struct stamp *stamp = &item->stamp[SOURCE];
	struct xattr acl;

	for (size_t done = 0; !err && xattrs_next(xattrs_of(item, task->buffer), &done, &acl);) {
		if (!xattr_is_acl(acl.name))
			continue;
		stamp->mode = acl_safe_mode((struct acl){ (char *)acl.value, acl.len }, stamp->mode);
		stamp->marks |= MARK_ACL;
	}
	return err;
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
		err = read_xattrs(task, item, fd);
	close(fd);
	return err;
}

/* A file that was staged in, and renamed over another, has brought its permissions along. */
static bool is_renamed_input(const struct item *item)
{
	return item->flags & ITEM_SUPPLANTS && !(item->stamp[SOURCE].marks & MARK_MADE);
}

static bool keeps_own_acls(const struct task *task, const struct item *item)
{
	return is_renamed_input(item) ||
	       (task->batch->flags & BATCH_OWN_ACLS && !(item->stamp[SOURCE].marks & MARK_MADE));
}

/* Whether a new file can be made with its final permissions, which saves two calls. */
static bool is_made_as_it_ends(const struct task *task, const struct item *item)
{
	return !item->old.mode && !(item->flags & ITEM_PRIVATE) && !keeps_own_acls(task, item) &&
	       permissions_are_plain(&item->stamp[SOURCE]);
}

static struct name trial_name(const struct task *task, const struct item *item)
{
	return temp_name(task->request->temp_tag, request_name(task->request, item).text);
}

/* An early copy only stands in for what was there before it, if anything was. */
static int base_from_target(struct task *task, const struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];
	int err = -ENOENT;

	if (!(item->flags & ITEM_EARLY))
		return base_from_old(&task->base, (struct named){ task->dir_fd, item->name[TARGET] }, source, NULL);
	for (int is_foreign = 0; is_foreign < 2 && err == -ENOENT; is_foreign++)
		err = base_from_old(&task->base,
				    (struct named){ task->dir_fd, name_aside(task, item, is_foreign).text }, source,
				    NULL);
	return err;
}

/* For a temporary file that is still closed to others. */
static int find_base(struct task *task, const struct item *item)
{
	const struct stamp *source = &item->stamp[SOURCE];
	const struct name trial = trial_name(task, item);
	const int err = item->old.mode && !is_renamed_input(item) ? base_from_target(task, item) : -ENOENT;

	if (err != -ENOENT)
		return err;
	return base_from_trial(&task->base, (struct named){ task->dir_fd, trial.text }, creation_of(source, 0));
}

/*
 * A file that the job has put in the place of another of its own would not have taken that one's mode. So a class that
 * gets nothing in a new file there gets nothing in this one.
 */
static int close_as_made(const struct task *task, const struct item *item, struct stamp *source)
{
	const struct name trial = trial_name(task, item);
	struct base new = { 0 };
	int err;

	if (!(item->old_source || item->flags & ITEM_SUPPLANTS) || !(source->marks & MARK_UMASK) ||
	    (source->mode & S_IRWXG && source->mode & S_IRWXO))
		return 0;
	err = base_from_trial(&new, (struct named){ task->dir_fd, trial.text }, creation_of(source, 0));
	source->marks &= ~((new.mode &S_IRWXG ? 0 : S_IRWXG) | (new.mode &S_IRWXO ? 0 : S_IRWXO));
	base_clear(&new);
	return err;
}

/* With `own`, the file's permissions are the ones to start from. Returns as attrs_set(). */
static int set_attrs(struct task *task, const struct item *item, struct held_file *file, const struct base *own,
		     uint32_t what)
{
	struct attrs attrs = { what | ATTRS_ALL, item->stamp[SOURCE], xattrs_of(item, task->buffer),
			       own ? own : &task->base, task->request->umask };
	int err = 0;

	if (item->flags & ITEM_PRIVATE)
		attrs.what &= ~ATTRS_PERMISSIONS;
	else if (!own)
		err = find_base(task, item);
	if (!err && !own && !attrs.base->is_new)
		err = close_as_made(task, item, &attrs.source);
	if (S_ISDIR(attrs.source.mode) && item->flags & ITEM_SUPPLANTS) {
		/* If the trial fails, the umask counts. It moves the directory's time. */
		close_as_made(task, item, &attrs.source);
		err = stamp_opened(file->fd, &file->stamp);
		attrs.what |= ATTRS_REMADE;
	}
	if (keeps_own_acls(task, item))
		attrs.what |= ATTRS_OWN_ACLS;
	if (!attrs.base->is_new && item->synced_permissions == stamp_permissions(&attrs.source))
		attrs.what |= ATTRS_IN_SYNC;
	return err ? err : attrs_set(file, &attrs, &task->request->lost);
}

static int set_link_attrs(struct task *task, const struct item *item)
{
	const struct name name = request_name(task->request, item);

	return attrs_set_unopened((struct named){ task->dir_fd, name.text }, &item->stamp[SOURCE],
				  &task->request->lost);
}

static int set_open_attrs(struct task *task, struct item *item, int fd)
{
	struct held_file file;
	struct base own;
	int err = item->flags & ITEM_TEMP ? temp_finish(fd, item->stamp[SOURCE].size, &item->temp) : 0;

	if (!err)
		err = file_hold_open(fd, &file);
	if (err || item->flags & ITEM_TEMP)
		return err ? err : set_attrs(task, item, &file, NULL, 0);
	/* The stamp that this leaves is recorded as that of a true copy. Other names may have moved its ctime. */
	if (S_ISREG(item->old.mode) && (file.stamp.size != item->old.size || file.stamp.mtime_ns != item->old.mtime_ns))
		return -E_NEWER;
	own = base_own(&file.stamp, S_ISDIR(file.stamp.mode) && task->batch->flags & BATCH_FRESH);
	/* Its mode may have been opened up since it was examined. */
	if (S_ISDIR(item->old.mode) && item->old.ino == file.stamp.ino)
		own.mode &= item->old.mode | ~S_IRWXU;
	return set_attrs(task, item, &file, &own, item->flags & ITEM_ALL_OURS ? ATTRS_PRUNE : 0);
}

int file_set_attrs(struct task *task, struct item *item)
{
	const bool is_dir = S_ISDIR(item->stamp[SOURCE].mode), is_temp = item->flags & ITEM_TEMP;
	int fd, changes, err;

	if (S_ISLNK(item->stamp[SOURCE].mode))
		return item->stamp[TARGET].mtime_ns == item->stamp[SOURCE].mtime_ns ? 0 : set_link_attrs(task, item);
	fd = file_open(task, item, is_temp ? O_WRONLY : O_RDONLY);
	if (fd == -EACCES && !is_temp) {
		task->request->lost |= LOST_MODES;
		return 0;
	}
	if (fd < 0)
		return fd;
	changes = set_open_attrs(task, item, fd);
	err = MIN(changes, 0);
	if (!err && (changes || is_temp) && !flush_later(task) && fsync(fd) && !(is_dir && errno == EINVAL))
		err = -errno;
	return close_checked(fd, err ? err : stamp_opened(fd, &item->stamp[TARGET]));
}

static int create_temp(struct task *task, struct item *item, struct creation how)
{
	const struct name temp = temp_name(task->request->temp_tag, item->name[TARGET]);
	const int fd = create_file((struct named){ task->dir_fd, temp.text }, how);

	item->temp = (struct temp_mark){ 0 };
	item->flags |= fd < 0 ? 0 : ITEM_TEMP;
	return fd;
}

static int write_link(struct task *task, struct item *item)
{
	const struct name temp = temp_name(task->request->temp_tag, item->name[TARGET]);
	const char *text = task->buffer + item->data_at;
	int err;

	if (!item->data_len || text[item->data_len - 1])
		return -EPROTO;
	err = create_symlink((struct named){ task->dir_fd, temp.text }, text);
	if (err)
		return err;
	item->flags |= ITEM_TEMP;
	return set_link_attrs(task, item);
}

/* Returns the open file. */
static int write_file(struct task *task, struct item *item)
{
	const bool as_it_ends = is_made_as_it_ends(task, item);
	int fd = create_temp(task, item, as_it_ends ? creation_of(&item->stamp[SOURCE], 0) : PRIVATE_FILE), err;
	struct held_file file;
	struct base own;
	ssize_t put;

	if (fd < 0)
		return fd;
	put = io_now(
		(struct io){ .kind = IO_WRITE, .fd = fd, .data = task->buffer + item->data_at, .len = item->data_len });
	err = put < 0 ? (int)put : file_hold_open(fd, &file);
	if (!err) {
		own = base_own(&file.stamp, true);
		err = set_attrs(task, item, &file, as_it_ends ? &own : NULL, ATTRS_WRITTEN);
	}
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
	const size_t most = MIN(worker_limits.flushes_per_channel, MOST_FLUSHES);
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
		err = tolerate_loss(fchmod(fd, TEMP_MODE), LOST_MODES, &task->request->lost);
	return close_checked(fd, err);
}

int file_create(struct task *task, struct item *item)
{
	int fd, err;

	if (task->request->flags & WITH_RESUME)
		return resume_temp(task, item);
	fd = create_temp(task, item, PRIVATE_FILE);
	if (fd < 0)
		return fd;
	err = temp_resize(fd, item->stamp[SOURCE].size, &item->temp);
	return close_checked(fd, err ? err : stamp_opened(fd, &item->stamp[TARGET]));
}
