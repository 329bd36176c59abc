#include "fs/mirror/second_names.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/db/dbmap.h"
#include "fs/db/journal_file.h"
#include "fs/loop/loop.h"
#include "fs/mirror/editions.h"
#include "fs/mirror/protocol.h"
#include "fs/mirror/second.h"
#include "fs/storage/disk.h"

#define LOOK_EVERY_NS NS_PER_S

static struct {
	uint64_t link;
	struct journal_file current, next;
	int end_fd;
	int64_t looked_ns;
	struct mutex mutex;
} names = { .current = NO_JOURNAL_FILE, .next = NO_JOURNAL_FILE, .end_fd = -1 };

/* Without this, a journal that has lost its end would look like a whole one of an earlier time. */
static int record_end(uint64_t bytes)
{
	errno = ENOSPC;
	return pwrite(names.end_fd, &bytes, sizeof(bytes), 0) == sizeof(bytes) ? 0 : dbmap_error();
}

static int open_end(void)
{
	if (names.end_fd >= 0)
		close(names.end_fd);
	names.end_fd = journal_open(second_dir_fd(0), JOURNAL_END_FILE, O_WRONLY | O_CREAT | O_NOFOLLOW);
	return MIN(names.end_fd, 0);
}

static void drop_next(void)
{
	const int dir_fd = second_dir_fd(0);

	blocking_begin(BLOCKING_LONG);
	unlinkat(dir_fd, JOURNAL_NEXT_FILE, 0);
	blocking_end();
	journal_file_close(&names.next);
}

static int begin_next(void)
{
	journal_file_close(&names.next);
	return journal_file_create(&names.next, second_dir_fd(0));
}

static int install_next(void)
{
	const int dir_fd = second_dir_fd(0), fd = names.next.fd;
	const uint64_t bytes = names.next.bytes;
	int err = names.next.err ? names.next.err : open_end();

	/* At no moment may it ask for more than the journal has. */
	err = err ? err : record_end(0);
	if (err)
		return err;
	blocking_begin(BLOCKING_LONG);
	err = renameat(dir_fd, JOURNAL_NEXT_FILE, dir_fd, JOURNAL_FILE) ? dbmap_error() : 0;
	/* So that names stay protected when data fills the disk. */
	if (!err)
		fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)journal_most_bytes(bytes));
	blocking_end();
	if (err)
		return err;
	journal_file_close(&names.current);
	names.current = names.next;
	names.next = (struct journal_file)NO_JOURNAL_FILE;
	return record_end(bytes);
}

static bool has_length(int fd, uint64_t bytes)
{
	struct stat info;

	return !fstat(fd, &info) && info.st_nlink && (uint64_t)info.st_size == bytes;
}

/* A write only reaches the page cache, and so succeeds on a failing disk, and on a file that someone has removed. */
static int look_at_current(bool closely)
{
	/* An append would hide that it was cut. */
	if (!has_length(names.current.fd, names.current.bytes))
		return -EUCLEAN;
	if (!closely)
		return 0;
	names.looked_ns = monotonic_ns();
	return has_length(names.end_fd, sizeof(uint64_t)) ? db_failed_writes(names.current.fd) : -EUCLEAN;
}

static int add_changes(const struct rpc *call)
{
	int err = journal_file_append(&names.next, call->in, call->in_len);

	if (names.current.fd < 0)
		return err;
	err = look_at_current(!call->in_len || monotonic_ns() - names.looked_ns > LOOK_EVERY_NS);
	err = err ? err : journal_file_append(&names.current, call->in, call->in_len);
	return err ? err : record_end(names.current.bytes);
}

/* A journal that cannot be renewed, as on a full disk, serves on. */
static int unless_current_serves(int err)
{
	if (!err || names.current.fd < 0)
		return err;
	drop_next();
	return 0;
}

static int take_parcel(const struct parcel_req *req, const struct rpc *call)
{
	switch (req->kind) {
	case PARCEL_OPEN:
		journal_file_close(&names.current);
		return begin_next();
	case PARCEL_RENEW:
		return unless_current_serves(begin_next());
	case PARCEL_RECORDS:
		return unless_current_serves(journal_file_append(&names.next, call->in, call->in_len));
	case PARCEL_CHANGES:
		return add_changes(call);
	case PARCEL_INSTALL:
		return names.next.err ? unless_current_serves(names.next.err) : install_next();
	case PARCEL_EDITION:
		return names.current.err ? names.current.err : editions_set_copy(req->edition);
	default:
		return -EPROTO;
	}
}

static int check_disk(void)
{
	return disk_fault(0) ? disk_fault(0) : db_fault() == -ENOSPC ? 0 : db_fault();
}

static int serve_parcel(struct rpc *call)
{
	const struct parcel_req *req = call->req;
	int err;

	mutex_lock(&names.mutex);
	if (req->kind == PARCEL_OPEN)
		names.link = req->link;
	err = second_check() ? second_check() : !req->link || req->link != names.link ? -ESTALE : 0;
	if (!err) {
		err = check_disk() ? check_disk() : take_parcel(req, call);
		if (err) {
			names.link = 0;
			drop_next();
		}
		if (names.current.fd >= 0)
			disk_spare_for_stand_in(names.current.bytes);
		if (err == -ENOSPC)
			db_make_room(journal_most_bytes(names.current.bytes));
	}
	mutex_unlock(&names.mutex);
	return err;
}

void second_names_serve(void)
{
	rpc_serve(OP_MIRROR_PARCEL, serve_parcel);
}

static int flush_file(const char *name)
{
	const int fd = journal_open(second_dir_fd(0), name, O_RDONLY | O_NOFOLLOW);
	int err;

	if (fd < 0)
		return unless_absent(fd);
	blocking_begin(BLOCKING_LONG);
	err = fdatasync(fd) ? -errno : 0;
	close(fd);
	blocking_end();
	return err;
}

/* By name, since they may be an earlier daemon's. */
int second_names_flush(void)
{
	int err;

	mutex_lock(&names.mutex);
	drop_next();
	err = flush_file(JOURNAL_FILE);
	err = err ? err : flush_file(JOURNAL_END_FILE);
	mutex_unlock(&names.mutex);
	return err;
}
