/* FUSE operations on open files. */
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/buffer.h"
#include "fs/data/handle.h"
#include "fs/mount/isize.h"
#include "fs/mount/known.h"
#include "fs/mount/maps.h"
#include "fs/mount/opened.h"
#include "fs/mount/ops.h"

/* How often a create goes round between a name that is taken and one that is gone. */
#define MAX_CREATES 1000
#define MAX_COPY_BYTES (64 * MIB)
#define MAX_GROUPS 256

static int drop_setid(uint64_t ino, uint32_t mode)
{
	if (!(mode & S_ISUID) && (mode & (S_ISGID | S_IXGRP)) != (S_ISGID | S_IXGRP))
		return 0;
	return vfs_setattr(FROM_DAEMON, ino, &(struct attr_change){ .what = SET_DROP_SETID }, NULL);
}

/* For calls where the kernel goes by the mode that it last saw, and does not say whether the caller may keep the bits.
 */
static int drop_unseen_setid(fuse_req_t req, struct handle *handle)
{
	return fuse_req_ctx(req)->uid ? drop_setid(handle->file->ino, vfs_mode_for_writing(handle, 0)) : 0;
}

static void op_open(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	struct request_info request = ops_request();
	struct opened opened;
	/* Under an alias: the kernel looks the name up again, and then gets the inode's own number. */
	int err = ino == ino_of(ino) ? 0 : -ESTALE;

	alias_end_sighting(fuse_req_ctx(req)->pid);
	if (!err && request.drops_setid)
		err = drop_setid(ino, known_mode(ino));
	if (!err)
		err = opened_open(ino, info->flags, fuse_req_ctx(req)->pid, &opened);
	if (!err)
		isize_opened(opened_handle(opened.fh), info->flags);
	if (err)
		reply_status(req, err);
	else if (device_reply_open(req, request.unique, NULL, opened))
		opened_release(opened.fh);
}

static bool is_in_group(fuse_req_t req, gid_t group)
{
	gid_t groups[MAX_GROUPS];
	int count = fuse_req_getgroups(req, MAX_GROUPS, groups);

	for (int i = 0; i < MIN(count, MAX_GROUPS); i++)
		if (groups[i] == group)
			return true;
	return fuse_req_ctx(req)->gid == group;
}

/* The kernel checks nothing on a file that it believes to have created. */
static int check_access(fuse_req_t req, const struct attr *attr, int flags)
{
	uint32_t wanted = (flags & O_ACCMODE) == O_WRONLY ? 0 : R_OK, allowed = attr->mode;
	uid_t uid = fuse_req_ctx(req)->uid;

	if ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC)
		wanted |= W_OK;
	if (uid == attr->uid)
		allowed >>= 6;
	else if (is_in_group(req, attr->gid))
		allowed >>= 3;
	return !uid || (allowed & wanted) == wanted ? 0 : -EACCES;
}

/* Another node has made the name since the kernel looked for it. -EAGAIN if it is gone again. */
static int open_existing(fuse_req_t req, uint64_t dir, const char *name, int flags, bool drops_setid,
			 struct found *found, struct opened *opened)
{
	int err = vfs_lookup(dir, name, found);

	/* ESTALE has the kernel start over, and so follow a link or open a FIFO. */
	if (!err && !S_ISREG(found->attr.mode))
		return S_ISDIR(found->attr.mode) ? -EISDIR : -ESTALE;
	if (!err)
		err = check_access(req, &found->attr, flags);
	if (!err && drops_setid)
		err = drop_setid(found->attr.ino, found->attr.mode);
	if (!err)
		err = opened_open(found->attr.ino, flags, fuse_req_ctx(req)->pid, opened);
	if (flags & O_TRUNC)
		found->attr.size = 0;
	return err == -ENOENT || err == -ESTALE ? -EAGAIN : err;
}

static void op_create(fuse_req_t req, fuse_ino_t dir, const char *name, mode_t mode, struct fuse_file_info *info)
{
	const struct fuse_ctx *caller = fuse_req_ctx(req);
	const struct new_inode what = { S_IFREG | (mode & ALLPERMS), caller->uid, caller->gid,
					.umask = caller->umask & ACCESSPERMS };
	struct request_info request = ops_request();
	struct fuse_entry_param entry;
	struct opened opened = { 0 };
	struct found found;
	int err = -EAGAIN;

	for (int tries = 0; err == -EAGAIN && tries < MAX_CREATES; tries++) {
		if ((info->flags & O_TMPFILE) == O_TMPFILE)
			err = vfs_make_unnamed(ino_of(dir), &what, &found);
		else
			err = vfs_make(alias_origin(dir), ino_of(dir), name, &what, &found);
		if (!err)
			err = opened_open(found.attr.ino, info->flags & ~O_TRUNC, fuse_req_ctx(req)->pid, &opened);
		else if (err == -EEXIST && !(info->flags & O_EXCL))
			err = open_existing(req, ino_of(dir), name, info->flags, request.drops_setid, &found, &opened);
	}
	if (err) {
		reply_status(req, err);
		return;
	}
	/* Opening may have waited, and leases may have been recalled meanwhile. */
	found.attr_until_ns = 0;
	found.name_until_ns = vfs_name_until_ns(ino_of(dir), name, found.attr.ino);
	entry = known_entry(0, dir, name, &found);
	if (info->flags & O_TRUNC)
		isize_opened(opened_handle(opened.fh), info->flags);
	if (device_reply_open(req, request.unique, &entry, opened)) {
		known_forget(entry.ino, 1);
		opened_release(opened.fh);
	}
}

/* The daemon may have been stopped in the middle of the call. */
static ssize_t still_locked(struct handle *handle, ssize_t result)
{
	int err = result < 0 ? 0 : vfs_check_locks(handle);

	return err ? err : result;
}

static void op_read(fuse_req_t req, fuse_ino_t ino, size_t size, off_t offset, struct fuse_file_info *info)
{
	struct request_info request = ops_request();
	struct handle *handle = opened_handle(info->fh);
	int64_t began_ns = monotonic_ns();
	ssize_t len = vfs_check(handle);
	struct loan loan = { 0 };
	void *buffer = NULL;

	if (!len && request.fills_cache)
		len = vfs_watch_pages(handle);
	if (!len && vfs_borrow(handle, size, (uint64_t)offset, &loan)) {
		len = (ssize_t)(loan.len[0] + loan.len[1]);
	} else if (!len) {
		loan.data[0] = buffer = buffer_get(size);
		len = vfs_read(handle, buffer, size, (uint64_t)offset);
		loan.len[0] = (size_t)len;
	}
	if (request.fills_cache)
		len = isize_check_fill(handle, (uint64_t)offset, len);
	if (len >= 0 && request.fills_cache && vfs_note_pages(handle, &loan, size, (uint64_t)offset))
		len = -EIO;
	len = still_locked(handle, len);
	if (len > 0 && !request.fills_cache && maps_take_read(request.pid, info->flags, ino, &loan, (uint64_t)offset))
		len = -EIO;
	counters_data(ino, false, len, began_ns);
	if (len < 0)
		reply_status(req, len);
	else
		device_reply_data(req, request.unique, loan.data, loan.len);
	vfs_return(&loan);
	buffer_put(buffer, size);
}

static void reply_written(fuse_req_t req, ssize_t len)
{
	if (len < 0)
		reply_status(req, len);
	else
		fuse_reply_write(req, (size_t)len);
}

static ssize_t write_for_process(pid_t thread, struct handle *handle, const char *data, size_t size, uint64_t offset,
				 int flags)
{
	ssize_t len = vfs_write_for(thread, flags, handle, data, size, offset);
	int err = len > 0 && flags & O_DSYNC ? vfs_fsync(handle) : 0;

	return err ? err : len;
}

static void op_write(fuse_req_t req, fuse_ino_t ino, const char *data, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	struct handle *handle = opened_handle(info->fh);
	int64_t began_ns = monotonic_ns();
	bool drops_setid = ops_request().drops_setid;
	ssize_t result = info->writepage ? 0 : vfs_check(handle);

	if (info->writepage)
		writers_check_mapping(opened_writers(info->fh));
	if (!result && drops_setid)
		result = drop_setid(ino, vfs_mode_for_writing(handle, known_mode(ino)));
	if (!result && info->writepage)
		result = vfs_write_back(handle, data, size, (uint64_t)offset);
	else if (!result)
		result = write_for_process(fuse_req_ctx(req)->pid, handle, data, size, (uint64_t)offset, info->flags);
	counters_data(ino, true, result, began_ns);
	result = still_locked(handle, result);
	if (result > 0 && !info->writepage)
		isize_reached(ino, (uint64_t)offset + (uint64_t)result);
	writers_wrote(opened_writers(info->fh), info->writepage ? 0 : info->lock_owner, (uint64_t)offset, size, result);
	reply_written(req, result);
}

/* For a call whose failure leaves the file without something that its writer meant it to have. */
static void reply_or_tear(fuse_req_t req, struct handle *handle, int err)
{
	if (err == -EIO || err == -ENOSPC || err == -EDQUOT)
		vfs_tear(handle);
	reply_status(req, err);
}

static void op_flush(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	(void)ino;
	writers_close(opened_writers(info->fh), info->lock_owner, fuse_req_ctx(req)->pid);
	reply_or_tear(req, opened_handle(info->fh), vfs_flush(opened_handle(info->fh), info->lock_owner));
}

static void op_release(fuse_req_t req, fuse_ino_t ino, struct fuse_file_info *info)
{
	(void)ino;
	opened_release(info->fh);
	reply_status(req, 0);
}

static void op_fsync(fuse_req_t req, fuse_ino_t ino, int data_only, struct fuse_file_info *info)
{
	const int err = vfs_fsync(opened_handle(info->fh));

	(void)ino;
	(void)data_only;
	reply_or_tear(req, opened_handle(info->fh), err ? err : vfs_check(opened_handle(info->fh)));
}

static void op_fallocate(fuse_req_t req, fuse_ino_t ino, int mode, off_t offset, off_t len, struct fuse_file_info *info)
{
	struct handle *handle = opened_handle(info->fh);
	int err = vfs_check_locks(handle);

	(void)ino;
	if (handle->granted && !mode && len == 1 && (uint64_t)offset == GRANT_INFLATED_BYTES - 1) {
		reply_status(req, isize_inflate(handle));
		return;
	}
	if (!err)
		err = drop_unseen_setid(req, handle);
	reply_or_tear(req, handle, err ? err : vfs_fallocate(handle, mode, (uint64_t)offset, (uint64_t)len));
}

static void take_note(fuse_req_t req, struct handle *handle, const void *in)
{
	struct grant_note note;
	int err;

	memcpy(&note, in, sizeof(note));
	err = vfs_note(handle, fuse_req_ctx(req)->pid, &note);
	if (err)
		reply_status(req, err);
	else
		fuse_reply_ioctl(req, 0, &note, sizeof(note));
}

/* The preload library's way in. Set-ID bits must be cleared by a write, so such a file's writes stay with us. */
static void op_ioctl(fuse_req_t req, fuse_ino_t ino, int command, void *arg, struct fuse_file_info *info,
		     unsigned int flags, const void *in, size_t in_len, size_t out_len)
{
	struct grant grant;

	(void)arg;
	if ((unsigned int)command == GRANT_NOTE_IOCTL && !(flags & FUSE_IOCTL_DIR) &&
	    in_len == sizeof(struct grant_note) && out_len == in_len) {
		take_note(req, opened_handle(info->fh), in);
		return;
	}
	if ((unsigned int)command != GRANT_IOCTL || flags & FUSE_IOCTL_DIR || in_len != sizeof(grant) ||
	    out_len != sizeof(grant)) {
		reply_status(req, -ENOTTY);
		return;
	}
	memcpy(&grant, in, sizeof(grant));
	grant.answer = GRANT_NEVER;
	if (grant.version == GRANT_VERSION && !opened_is_passthrough(info->fh) &&
	    !(grant.write && (known_mode(ino) & (S_ISUID | S_ISGID) || opened_handle(info->fh)->file->may_be_setid)) &&
	    !vfs_check(opened_handle(info->fh)))
		vfs_grant(opened_handle(info->fh), &grant);
	if (grant.write && grant.answer == GRANT_GIVEN)
		writers_wrote(opened_writers(info->fh), 0, grant.offset, grant.len, (ssize_t)grant.len);
	fuse_reply_ioctl(req, 0, &grant, sizeof(grant));
}

#ifdef HAVE_FUSE_LSEEK
static void op_lseek(fuse_req_t req, fuse_ino_t ino, off_t offset, int whence, struct fuse_file_info *info)
{
	int64_t found = offset < 0 ? -ENXIO : vfs_seek(opened_handle(info->fh), (uint64_t)offset, whence);

	(void)ino;
	if (found < 0)
		reply_status(req, found);
	else
		fuse_reply_lseek(req, found);
}
#endif

#ifdef HAVE_FUSE_COPY
static ssize_t copy(struct handle *from, uint64_t from_offset, struct handle *to, uint64_t to_offset, size_t len)
{
	void *buffer = buffer_get(CHUNK_BYTES);
	ssize_t result = still_locked(to, still_locked(from, 1));
	size_t done = 0;

	while (done < len && result > 0) {
		int64_t began_ns = monotonic_ns();

		result = vfs_read(from, buffer, MIN(len - done, CHUNK_BYTES), from_offset + done);
		counters_data(from->file->ino, false, result, began_ns);
		if (result <= 0)
			break;
		began_ns = monotonic_ns();
		result = vfs_write(to, buffer, (size_t)result, to_offset + done);
		counters_data(to->file->ino, true, result, began_ns);
		done += (size_t)MAX(result, 0);
	}
	buffer_put(buffer, CHUNK_BYTES);
	return done ? (ssize_t)done : result;
}

static void op_copy_file_range(fuse_req_t req, fuse_ino_t from_ino, off_t from_offset, struct fuse_file_info *from,
			       fuse_ino_t to_ino, off_t to_offset, struct fuse_file_info *to, size_t len, int flags)
{
	struct handle *target = opened_handle(to->fh);
	ssize_t result;

	(void)from_ino;
	(void)to_ino;
	(void)flags;
	/* After our copy the kernel would discard whole pages, with any stores beside it. Now it copies by itself. */
	if (target->file->nr_mappable) {
		reply_status(req, -EOPNOTSUPP);
		return;
	}
	result = drop_unseen_setid(req, target);
	if (!result)
		result = copy(opened_handle(from->fh), (uint64_t)from_offset, target, (uint64_t)to_offset,
			      MIN(len, MAX_COPY_BYTES));
	writers_wrote(opened_writers(to->fh), 0, (uint64_t)to_offset, (size_t)MAX(result, 0), result);
	reply_written(req, result);
}
#endif

void ops_add_files(struct fuse_lowlevel_ops *ops)
{
	ops->open = op_open;
	ops->create = op_create;
	ops->read = op_read;
	ops->write = op_write;
	ops->flush = op_flush;
	ops->release = op_release;
	ops->fsync = op_fsync;
	ops->fallocate = op_fallocate;
	ops->ioctl = op_ioctl;
#ifdef HAVE_FUSE_LSEEK
	ops->lseek = op_lseek;
#endif
#ifdef HAVE_FUSE_COPY
	ops->copy_file_range = op_copy_file_range;
#endif
}
