/* FUSE operations on open files. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/proc.h"
#include "fs/client/cache.h"
#include "fs/client/open_file.h"
#include "fs/fuse/arrival.h"
#include "fs/fuse/file_table.h"
#include "fs/fuse/inode_table.h"
#include "fs/fuse/isize.h"
#include "fs/fuse/kept_pages.h"
#include "fs/fuse/maps.h"
#include "fs/fuse/ops.h"
#include "fs/fuse/padding.h"
#include "fs/loop/buffer.h"
#include "fs/net/gate.h"
#include "fs/proto/backing.h"
#include "fs/storage/page_cache.h"

/* How often a create goes round between a name that is taken and one that is gone. */
#define MAX_CREATES 1000
#define MAX_COPY_BYTES (64 * MIB)

static int drop_setid(uint64_t ino, uint32_t mode)
{
	if (!(mode & S_ISUID) && (mode & (S_ISGID | S_IXGRP)) != (S_ISGID | S_IXGRP))
		return 0;
	return vfs_setattr(FROM_DAEMON, ino, &(struct attr_change){ .what = SET_DROP_SETID }, NULL);
}

/* For calls where the kernel goes by the mode that it last saw, and does not say whether the caller may keep the bits.
 */
static int drop_unseen_setid(uid_t uid, struct handle *handle)
{
	return uid ? drop_setid(handle->file->ino, vfs_mode_for_writing(handle, 0)) : 0;
}

/* The node may have been cut off while the file was made or emptied. */
static int check_opened(const struct fuse_request *request, struct opened opened)
{
	const int err = request->changed_id ? gate_check_since(request->nr_cuts) : 0;

	if (err)
		file_table_release(opened.fh);
	return err;
}

/* A listing renews the kernel's names with no lookup. -ESTALE has it look this one up after all. */
static int check_still_there(uint64_t ino)
{
	struct found found;

	if (!has_backing() || !cache_get_attr(ino, &found) || !backing_use_inode(&found.attr))
		return 0;
	return vfs_getattr(ino, &found) || found.attr.nlink ? 0 : -ESTALE;
}

static int op_open(struct fuse_request *request)
{
	const uint64_t ino = request->node_id;
	const int flags = (int)request->in.open.flags;
	struct opened opened;
	/* Under an alias: the kernel looks the name up again, and then gets the inode's own number. */
	int err = ino == ino_of(ino) ? check_still_there(ino) : -ESTALE;

	alias_end_sighting(request->pid);
	if (!err && request->in.open.open_flags & OPEN_DROPS_SETID)
		err = drop_setid(ino, inode_table_mode(ino));
	if (!err)
		err = file_table_open(ino, flags, request->pid, &opened);
	if (!err)
		err = check_opened(request, opened);
	if (err)
		return err;
	isize_opened(file_table_handle(opened.fh), flags);
	if (device_reply_open(request->unique, NULL, opened))
		file_table_release(opened.fh);
	return ANSWERED;
}

bool request_is_in_group(const struct fuse_request *request, gid_t group)
{
	char status[16 * KIB], *end;
	const char *at = proc_read(request->pid, "status", status, sizeof(status)) ? strstr(status, "\nGroups:") : NULL;

	for (at = at ? at + strlen("\nGroups:") : "";; at = end) {
		const unsigned long listed = strtoul(at, &end, 10);

		if (end == at)
			return request->gid == group;
		if (listed == group)
			return true;
	}
}

/* The kernel checks nothing on a file that it believes to have created. */
static int check_access(const struct fuse_request *request, const struct attr *attr, int flags)
{
	uint32_t wanted = (flags & O_ACCMODE) == O_WRONLY ? 0 : R_OK, allowed = attr->mode;
	const uid_t uid = request->uid;

	if ((flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC)
		wanted |= W_OK;
	if (uid == attr->uid)
		allowed >>= 6;
	else if (request_is_in_group(request, attr->gid))
		allowed >>= 3;
	return !uid || (allowed & wanted) == wanted ? 0 : -EACCES;
}

/* Another node has made the name since the kernel looked for it. -EAGAIN if it is gone again. */
static int open_existing(const struct fuse_request *request, struct found *found, struct opened *opened)
{
	const int flags = (int)request->in.create.flags;
	int err = vfs_lookup(ino_of(request->node_id), request->data, found);

	/* ESTALE has the kernel start over, and so follow a link or open a FIFO. */
	if (!err && !S_ISREG(found->attr.mode))
		return S_ISDIR(found->attr.mode) ? -EISDIR : -ESTALE;
	/* Likewise, only the kernel goes by an ACL. */
	if (!err && found->attr.marks & MARK_ACL && has_backing() && request->uid && request->uid != found->attr.uid)
		return -ESTALE;
	if (!err)
		err = check_access(request, &found->attr, flags);
	if (!err && request->in.create.open_flags & OPEN_DROPS_SETID)
		err = drop_setid(found->attr.ino, found->attr.mode);
	if (!err)
		err = file_table_open(found->attr.ino, flags, request->pid, opened);
	if (flags & O_TRUNC)
		found->attr.size = 0;
	return err == -ENOENT || err == -ESTALE ? -EAGAIN : err;
}

static void lease_new_attr(uint64_t dir, struct found *found)
{
	struct found leased;

	if (dir == alias_cached(ino_of(dir)) && !vfs_getattr(found->attr.ino, &leased) && leased.attr_until_ns &&
	    leased.attr.version == found->attr.version)
		*found = leased;
}

/* TMPFILE too. */
static int op_create(struct fuse_request *request)
{
	const struct create_in *in = &request->in.create;
	const struct new_inode what = { S_IFREG | (in->mode & ALLPERMS), request->uid, request->gid,
					.umask = in->umask & ACCESSPERMS };
	const uint64_t dir = request->node_id;
	const int flags = (int)in->flags;
	struct fuse_entry_out entry;
	struct opened opened = { 0 };
	struct found found;
	bool is_new = false;
	int64_t began_ns;
	int err = -EAGAIN;

	for (int tries = 0; err == -EAGAIN && tries < MAX_CREATES; tries++) {
		if (request->opcode == OPCODE_TMPFILE)
			err = vfs_make_unnamed(ino_of(dir), &what, &found);
		else
			err = vfs_make(alias_origin(dir), ino_of(dir), request->data, &what, &found);
		is_new = !err;
		if (!err)
			err = file_table_open(found.attr.ino, flags & ~O_TRUNC, request->pid, &opened);
		else if (err == -EEXIST && !(flags & O_EXCL))
			err = open_existing(request, &found, &opened);
	}
	if (!err)
		err = check_opened(request, opened);
	if (err)
		return err;
	/* Opening may have waited, and leases may have been recalled meanwhile. */
	found.attr_until_ns = 0;
	/* The kernel checks the new file's permissions next, and would ask for its attributes. */
	if (is_new && request->opcode == FUSE_CREATE && !opened.backing_id)
		lease_new_attr(dir, &found);
	found.name_until_ns = vfs_name_until_ns(ino_of(dir), request->data, found.attr.ino);
	began_ns = monotonic_ns();
	entry = inode_table_created(dir, request->data, &found);
	arrival_expect_entry(request, request->data, &entry, began_ns);
	if (flags & O_TRUNC)
		isize_opened(file_table_handle(opened.fh), flags);
	if (device_reply_open(request->unique, &entry, opened)) {
		inode_table_forget(entry.nodeid, 1);
		file_table_release(opened.fh);
	}
	return ANSWERED;
}

/* The daemon may have been stopped in the middle of the call. */
static ssize_t still_locked(struct handle *handle, ssize_t result)
{
	int err = result < 0 ? 0 : vfs_check_locks(handle);

	return err ? err : result;
}

/* `buffer` is got when it is first needed. */
static ssize_t read_copy(struct handle *handle, size_t size, uint64_t offset, struct loan *loan, void **buffer)
{
	ssize_t len;

	if (!*buffer)
		*buffer = buffer_get(size);
	len = vfs_read(handle, *buffer, size, offset);
	loan->data[0] = *buffer;
	loan->len[0] = (size_t)len;
	return len;
}

static ssize_t read_into(struct handle *handle, size_t size, uint64_t offset, struct loan *loan, void **buffer)
{
	if (vfs_borrow(handle, size, offset, loan))
		return (ssize_t)(loan->len[0] + loan->len[1]);
	return read_copy(handle, size, offset, loan, buffer);
}

/* A read stops short before a gap, and the next one fails. */
static ssize_t read_for_process(struct handle *handle, size_t size, uint64_t offset, struct loan *loan, void **buffer)
{
	ssize_t len = read_into(handle, size, offset, loan, buffer);
	const size_t readable = len == -EIO ? vfs_readable(handle, offset, size) : 0;

	return readable ? read_copy(handle, readable, offset, loan, buffer) : len;
}

static ssize_t read_for_cache(struct handle *handle, size_t size, uint64_t offset, struct loan *loan, void **buffer)
{
	ssize_t len;

	kept_pages_fill(handle->file->ino);
	len = vfs_watch_pages(handle);
	for (unsigned int tries = 0; len >= 0; tries++) {
		/* Read-ahead would take a further try for the program's second reading. */
		len = (tries ? read_copy : read_into)(handle, size, offset, loan, buffer);
		len = isize_check_fill(handle, offset, len);
		if (len < 0 || (size_t)len == size || padding_admit(handle, offset + (uint64_t)len, tries))
			break;
		vfs_return(loan);
	}
	return len >= 0 && vfs_note_pages(handle, loan, size, offset) ? -EIO : len;
}

static int op_read(struct fuse_request *request)
{
	const struct fuse_read_in *in = &request->in.read;
	const bool fills_cache = !(in->read_flags & FUSE_READ_LOCKOWNER);
	const uint64_t ino = request->node_id, offset = in->offset;
	const size_t size = in->size;
	struct handle *handle = file_table_handle(in->fh);
	int64_t began_ns = monotonic_ns();
	ssize_t len = vfs_check_reading(handle);
	struct loan loan = { 0 };
	void *buffer = NULL;

	if (!len && !fills_cache)
		len = file_table_before_direct_io(in->fh, offset, size);
	if (!len && fills_cache)
		len = read_for_cache(handle, size, offset, &loan, &buffer);
	else if (!len)
		len = read_for_process(handle, size, offset, &loan, &buffer);
	len = still_locked(handle, len);
	if (len >= 0 && fills_cache)
		file_table_guard_pages(in->fh);
	if (len > 0 && !fills_cache && maps_take_read(request->pid, (int)in->flags, ino, &loan, offset))
		len = -EIO;
	counters_data(ino, false, len, began_ns);
	kept_pages_count_read(ino, (size_t)MAX(len, 0));
	if (len >= 0)
		device_reply_data(request->unique, loan.data, loan.len);
	vfs_return(&loan);
	buffer_put(buffer, size);
	return len < 0 ? (int)len : ANSWERED;
}

static int reply_written(const struct fuse_request *request, ssize_t len)
{
	return len < 0 ? (int)len
		       : answer(request, &(struct fuse_write_out){ .size = (uint32_t)len },
				sizeof(struct fuse_write_out));
}

static ssize_t write_for_process(pid_t thread, struct handle *handle, const char *data, size_t size, uint64_t offset,
				 int flags)
{
	ssize_t len = vfs_write_for(thread, flags, handle, data, size, offset);
	int err = len > 0 && flags & O_DSYNC ? vfs_fsync(handle) : 0;

	return err ? err : len;
}

static ssize_t carry_out_write(const struct fuse_request *request)
{
	const struct fuse_write_in *in = &request->in.write;
	const bool is_dirty_page = in->write_flags & FUSE_WRITE_CACHE;
	const uint64_t ino = request->node_id;
	struct handle *handle = file_table_handle(in->fh);
	int64_t began_ns = monotonic_ns();
	ssize_t result = is_dirty_page ? 0 : vfs_check(handle);

	if (is_dirty_page)
		writers_check_mapping(file_table_writers(in->fh));
	else if (!result)
		result = file_table_before_direct_io(in->fh, in->offset, in->size);
	if (!result && in->write_flags & WRITE_DROPS_SETID)
		result = drop_setid(ino, vfs_mode_for_writing(handle, inode_table_mode(ino)));
	if (!result && is_dirty_page)
		result = vfs_write_back(handle, request->data, in->size, in->offset);
	else if (!result)
		result = write_for_process(request->pid, handle, request->data, in->size, in->offset, (int)in->flags);
	counters_data(ino, true, result, began_ns);
	result = still_locked(handle, result);
	if (result > 0 && !is_dirty_page)
		isize_reached(ino, in->offset + (uint64_t)result);
	writers_wrote(file_table_writers(in->fh), is_dirty_page ? 0 : in->lock_owner, in->offset, in->size, result);
	return result;
}

/* The pieces of an asynchronous append start in order, and must take their turns before anything waits. */
static int op_write(struct fuse_request *request)
{
	struct mutex *turn = request_is_append(request) ? &file_table_handle(request->in.fh)->append_turn : NULL;
	ssize_t result;

	if (turn)
		mutex_lock(turn);
	result = carry_out_write(request);
	if (turn)
		mutex_unlock(turn);
	return reply_written(request, result);
}

/* For a call whose failure leaves the file without something that its writer meant it to have. */
static int tear_on_failure(struct handle *handle, int err)
{
	if (err == -EIO || err == -ENOSPC || err == -EDQUOT)
		vfs_tear(handle);
	return err;
}

static int op_flush(struct fuse_request *request)
{
	const struct fuse_flush_in *in = &request->in.flush;

	writers_close(file_table_writers(in->fh), in->lock_owner, request->pid);
	if (file_table_handle(in->fh)->is_for_mapping)
		return 0;
	return tear_on_failure(file_table_handle(in->fh), vfs_flush(file_table_handle(in->fh), in->lock_owner));
}

static int op_release(struct fuse_request *request)
{
	file_table_release(request->in.fh);
	return 0;
}

static int op_fsync(struct fuse_request *request)
{
	struct handle *handle = file_table_handle(request->in.fh);
	const int err = vfs_fsync(handle);

	return tear_on_failure(handle, err ? err : vfs_check(handle));
}

static int op_fallocate(struct fuse_request *request)
{
	const struct fuse_fallocate_in *in = &request->in.fallocate;
	struct handle *handle = file_table_handle(in->fh);
	int err = vfs_check_locks(handle);

	if (handle->granted && !in->mode && in->length == 1 && in->offset == GRANT_INFLATED_BYTES - 1)
		return isize_inflate(handle);
	if (!err)
		err = drop_unseen_setid(request->uid, handle);
	if (!err)
		err = vfs_fallocate(handle, (int)in->mode, in->offset, in->length);
	if (!err && !(in->mode & FALLOC_FL_KEEP_SIZE))
		isize_reached(handle->file->ino, in->offset + in->length);
	return tear_on_failure(handle, err);
}

static int reply_ioctl(const struct fuse_request *request, const void *out)
{
	const struct fuse_ioctl_out success = { 0 };

	device_reply_data(request->unique, (const void *[]){ &success, out },
			  (size_t[]){ sizeof(success), request->in.ioctl.out_size });
	return ANSWERED;
}

static int take_note(const struct fuse_request *request)
{
	struct grant_note note;
	int err;

	memcpy(&note, request->data, sizeof(note));
	err = vfs_note(file_table_handle(request->in.fh), request->pid, &note);
	return err ? err : reply_ioctl(request, &note);
}

/* Set-ID bits must be cleared by a write, so such a file's writes stay with us. */
static int give_grant(const struct fuse_request *request)
{
	const uint64_t fh = request->in.fh;
	struct handle *handle = file_table_handle(fh);
	const bool may_be_setid =
		inode_table_mode(request->node_id) & (S_ISUID | S_ISGID) || handle->file->may_be_setid;
	struct grant grant;

	memcpy(&grant, request->data, sizeof(grant));
	grant.answer = GRANT_NEVER;
	page_cache_await();
	if (grant.version == GRANT_VERSION && !file_table_is_passthrough(fh) && !(grant.write && may_be_setid) &&
	    !vfs_check_reading(handle))
		vfs_grant(handle, &grant);
	if (grant.write && grant.answer == GRANT_GIVEN)
		writers_wrote(file_table_writers(fh), 0, grant.offset, grant.len, (ssize_t)grant.len);
	return reply_ioctl(request, &grant);
}

/* The preload library's way in. */
static int op_ioctl(struct fuse_request *request)
{
	const struct fuse_ioctl_in *in = &request->in.ioctl;

	if (in->flags & FUSE_IOCTL_DIR || in->out_size != request->data_len)
		return -ENOTTY;
	if (in->cmd == GRANT_NOTE_IOCTL && request->data_len == sizeof(struct grant_note))
		return take_note(request);
	return in->cmd == GRANT_IOCTL && request->data_len == sizeof(struct grant) ? give_grant(request) : -ENOTTY;
}

static int op_lseek(struct fuse_request *request)
{
	const struct fuse_lseek_in *in = &request->in.lseek;
	const int64_t found =
		in->offset > FILE_MAX_BYTES ? -ENXIO : vfs_seek(file_table_handle(in->fh), in->offset, (int)in->whence);

	return found < 0 ? (int)found
			 : answer(request, &(struct fuse_lseek_out){ (uint64_t)found }, sizeof(struct fuse_lseek_out));
}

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

static int op_copy_file_range(struct fuse_request *request)
{
	const struct copy_in *in = &request->in.copy;
	struct handle *target = file_table_handle(in->to_fh);
	ssize_t result;

	/* After our copy the kernel would discard whole pages, with any stores beside it. Now it copies by itself. */
	if (target->file->nr_mappable)
		return -EOPNOTSUPP;
	result = drop_unseen_setid(request->uid, target);
	if (!result)
		result = copy(file_table_handle(in->from_fh), in->from_offset, target, in->to_offset,
			      MIN(in->len, MAX_COPY_BYTES));
	if (result > 0)
		isize_reached(target->file->ino, in->to_offset + (uint64_t)result);
	writers_wrote(file_table_writers(in->to_fh), 0, in->to_offset, (size_t)MAX(result, 0), result);
	return reply_written(request, result);
}

const struct fuse_op ops_files[] = {
	{ FUSE_OPEN, op_open, sizeof(struct open_in), CALL_OPEN, 0 },
	{ FUSE_CREATE, op_create, sizeof(struct create_in), CALL_CREATE, CHANGES_INODE },
	{ OPCODE_TMPFILE, op_create, sizeof(struct create_in), CALL_CREATE, CHANGES_INODE },
	{ FUSE_READ, op_read, sizeof(struct fuse_read_in), CALL_UNCOUNTED, USES_HANDLE },
	{ FUSE_WRITE, op_write, sizeof(struct fuse_write_in), CALL_UNCOUNTED, USES_HANDLE | CHANGES_INODE },
	{ FUSE_FLUSH, op_flush, sizeof(struct fuse_flush_in), CALL_CLOSE, USES_HANDLE },
	{ FUSE_RELEASE, op_release, sizeof(struct fuse_release_in), CALL_UNCOUNTED, USES_HANDLE },
	{ FUSE_FSYNC, op_fsync, sizeof(struct fuse_fsync_in), CALL_SYNC, USES_HANDLE },
	{ FUSE_FALLOCATE, op_fallocate, sizeof(struct fuse_fallocate_in), CALL_OTHER, USES_HANDLE | CHANGES_INODE },
	{ FUSE_IOCTL, op_ioctl, sizeof(struct fuse_ioctl_in), CALL_OTHER, USES_HANDLE },
	{ FUSE_LSEEK, op_lseek, sizeof(struct fuse_lseek_in), CALL_OTHER, USES_HANDLE },
	{ OPCODE_COPY, op_copy_file_range, sizeof(struct copy_in), CALL_UNCOUNTED, USES_HANDLE },
	{ 0 },
};
