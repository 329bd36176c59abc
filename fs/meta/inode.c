#include "fs/meta/inode.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/replica_holders.h"
#include "fs/meta/xattr.h"
#include "fs/proto/backing.h"

_Static_assert(sizeof(struct attr) == 112 && offsetof(struct inode, name) == 128, "store format");

/* Numbers are set aside in batches, so that handing one out seldom changes the database. */
#define NUMBERS_PER_BATCH 4096

/* Stored. */
struct stored_counters {
	uint64_t next_serial;
	uint32_t incarnation, unused;
};

static const struct db_bytes counters_key = { "counters", 8 };
static struct {
	struct stored_counters stored;
	uint64_t next_serial;
	int64_t reopened_ns;
} inodes;

void (*inode_watcher)(uint64_t ino, const struct inode *inode);

int inode_get(uint64_t ino, struct inode *inode)
{
	struct db_key key = db_key(ino, 0);
	struct db_bytes value;
	const int err = db_get(DB_INODES, DB_BYTES(key), &value);

	if (err)
		return err == -ENOENT ? -ESTALE : err;
	if (value.len < offsetof(struct inode, name) || value.len > offsetof(struct inode, name) + NAME_BYTES)
		return -EIO;
	memcpy(inode, value.data, value.len);
	inode->name_len = (uint32_t)(value.len - offsetof(struct inode, name));
	inode->name[inode->name_len] = '\0';
	return 0;
}

int inode_begin(uint64_t ino, struct inode *inode, enum db_need need)
{
	int err = inode_get(ino, inode);

	return err ? err : db_begin(need);
}

void inode_put(const struct inode *inode)
{
	struct db_key key = db_key(inode->attr.ino, 0);

	db_put(DB_INODES, DB_BYTES(key), (struct db_bytes){ inode, offsetof(struct inode, name) + inode->name_len });
	replica_holders_note(inode->attr.ino, inode->attr.version);
	lease_outdate_attr(inode->attr.ino, false);
	if (inode_watcher)
		inode_watcher(inode->attr.ino, inode);
}

int inode_save(const struct inode *inode)
{
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	inode_put(inode);
	backing_note_inode(inode->attr.ino);
	return db_commit();
}

void inode_delete(uint64_t ino)
{
	struct db_key key = db_key(ino, 0);

	db_delete(DB_INODES, DB_BYTES(key));
	xattr_delete_all(ino);
	replica_holders_note(ino, VERSION_GONE);
	lease_outdate_attr(ino, true);
	if (inode_watcher)
		inode_watcher(ino, NULL);
	backing_note_inode(ino);
}

bool inode_touch(struct inode *inode, int64_t time_ns)
{
	/* Callers add 1 to the last time. */
	time_ns = MIN(time_ns, INT64_MAX - 1);
	if (time_ns <= inode->mtime_set_ns)
		return false;
	inode->attr.mtime_ns = inode->mtime_set_ns = time_ns;
	inode->attr.ctime_ns = MAX(inode->attr.ctime_ns, time_ns);
	inode->attr.version++;
	inode->attr.marks &= ~MARK_ATIME_SET;
	return true;
}

int inode_take_note(const struct note_req *note)
{
	struct inode inode;
	int err = note->written_ns ? inode_get(note->ino, &inode) : 0;

	if (err || !note->written_ns || !inode_touch(&inode, note->written_ns))
		return err;
	return inode_save(&inode);
}

uint64_t inode_count_unsaved(void)
{
	struct db_bytes key, value;
	uint64_t count = 0;
	int err = db_seek(DB_INODES, (struct db_bytes){ 0 }, &key, &value);

	for (; !err; err = db_next(DB_INODES, &key, &value)) {
		struct inode inode = { 0 };
		const struct attr *attr = &inode.attr;

		memcpy(&inode, value.data, MIN(value.len, offsetof(struct inode, name)));
		count += (S_ISREG(attr->mode) || S_ISLNK(attr->mode)) && attr->nlink &&
			 (!attr_is_saved(attr) || (inode.flags & INODE_UNSETTLED));
	}
	return count + (err != -ENOENT);
}

int64_t inode_reopened_ns(void)
{
	return inodes.reopened_ns;
}

uint64_t inode_next_number(void)
{
	if (inodes.next_serial == inodes.stored.next_serial) {
		struct stored_counters raised = inodes.stored;

		raised.next_serial += NUMBERS_PER_BATCH;
		if (raised.next_serial >> INO_SERIAL_BITS || db_begin(DB_FREES))
			return 0;
		db_put(DB_SETTINGS, counters_key, DB_BYTES(raised));
		if (db_commit())
			return 0;
		inodes.stored = raised;
	}
	return (uint64_t)job.own_home << INO_SERIAL_BITS | inodes.next_serial++;
}

static void put_root(void)
{
	int64_t now = realtime_ns();
	struct inode root = {
		.attr = { .ino = ROOT_INO, .parent = ROOT_INO, .size = DIR_BYTES, .mode = S_IFDIR | 0755, .nlink = 2 },
	};

	root.attr.uid = getuid();
	root.attr.gid = getgid();
	root.attr.marks = MARK_MADE | MARK_NO_MODE;
	root.attr.layout = job.root_layout;
	root.attr.atime_ns = root.attr.mtime_ns = root.attr.ctime_ns = now;
	inode_put(&root);
}

int inode_start(void)
{
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	if (db_read(DB_SETTINGS, counters_key, &inodes.stored, sizeof(inodes.stored))) {
		inodes.stored.next_serial = ROOT_INO + 1;
		if (home_is_here(ROOT_INO))
			put_root();
	}
	inodes.reopened_ns = inodes.stored.incarnation++ ? realtime_ns() : 0;
	job.incarnation = inodes.stored.incarnation;
	inodes.next_serial = inodes.stored.next_serial;
	db_put(DB_SETTINGS, counters_key, DB_BYTES(inodes.stored));
	return db_commit();
}
