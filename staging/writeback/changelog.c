/* How a home keeps its notes: see changelog.h. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "fs/cluster/job.h"
#include "fs/meta/xattr.h"
#include "fs/net/funnel.h"
#include "fs/net/rpc.h"
#include "fs/proto/acl.h"
#include "fs/proto/names.h"
#include "fs/proto/protocol.h"
#include "staging/writeback/changelog.h"

#define MOST_WAKE_PAUSE_NS (16 * NS_PER_S)

static struct {
	uint64_t counter;
	bool running, woken;
} home;

void (*changelog_watcher)(uint64_t id, uint64_t hash);

uint64_t place_of(uint64_t dir, const char *name)
{
	return XXH3_64bits_withSeed(name, strlen(name), dir);
}

bool changelog_has_chosen_acls(uint64_t ino)
{
	return !xattr_get(ino, XATTR_CHOSEN_ACLS, &(struct db_bytes){ 0 });
}

static uint64_t sum_chosen_acls(uint64_t ino)
{
	static const char names[] = XATTR_ACL_NAMES;
	struct db_bytes value;
	uint64_t sum = 0;

	if (changelog_has_chosen_acls(ino))
		for (const char *name = names; name < names + sizeof(names); name += strlen(name) + 1)
			if (!xattr_get(ino, name, &value))
				sum = XXH3_64bits_withSeed(value.data, value.len, sum);
	return sum;
}

uint64_t changelog_xattr_sum(uint64_t ino)
{
	const struct db_key first = db_key(ino, 0);
	char start[sizeof(ino) + 5];
	struct db_bytes key, value;
	uint64_t sum = sum_chosen_acls(ino);

	memcpy(mempcpy(start, &first, sizeof(ino)), "user.", sizeof(start) - sizeof(ino));
	for (bool more = !db_seek(DB_XATTRS, DB_BYTES(start), &key, &value);
	     more && key.len >= sizeof(start) && !memcmp(key.data, start, sizeof(start));
	     more = !db_next(DB_XATTRS, &key, &value))
		sum = XXH3_64bits_withSeed(value.data, value.len, XXH3_64bits_withSeed(key.data, key.len, sum));
	return sum;
}

uint64_t changelog_latest_seq(void)
{
	return (uint64_t)job.incarnation << ID_COUNTER_BITS | home.counter;
}

static void send_wake(void *arg)
{
	(void)arg;
	for (int64_t pause_ns = NS_PER_S;
	     home.running && home.woken && funnel_call(FLUSHER, OP_WB_WAKE, &(struct rpc){ 0 });
	     pause_ns = MIN(2 * pause_ns, MOST_WAKE_PAUSE_NS))
		fiber_sleep(pause_ns);
}

/* One is enough until the flusher collects. */
static void wake(void)
{
	if (home.woken || !home.running)
		return;
	home.woken = true;
	fiber_spawn(send_wake, NULL);
}

bool change_parse(struct db_bytes value, struct stored_change *record)
{
	if (value.len < sizeof(record->change) || value.len > sizeof(record->change) + NAME_BYTES)
		return false;
	memcpy(record, value.data, value.len);
	record->change.name_len = (uint32_t)(value.len - sizeof(record->change));
	record->name[record->change.name_len] = '\0';
	return true;
}

bool change_get(uint64_t id, uint64_t hash, struct stored_change *record)
{
	struct db_key key = db_key(id, hash);
	struct db_bytes value;

	return !db_get(DB_CHANGES, DB_BYTES(key), &value) && change_parse(value, record);
}

void change_put(const struct stored_change *record)
{
	struct db_key key = db_key(record->change.id, record->change.hash);

	db_put(DB_CHANGES, DB_BYTES(key),
	       (struct db_bytes){ record, sizeof(record->change) + record->change.name_len });
}

static bool is_of_earlier_daemon(const struct change *change)
{
	return change->seq >> ID_COUNTER_BITS != job.incarnation;
}

/* Returns whether there was a note already. */
static bool change_renew(uint64_t id, uint64_t hash, struct stored_change *record)
{
	const int64_t now = realtime_ns();
	const bool existed = change_get(id, hash, record);

	if (!existed)
		record->change = (struct change){ .id = id, .hash = hash, .first_ns = now };
	home.counter++;
	if (existed && !hash && is_of_earlier_daemon(&record->change))
		record->change.torn_seq = (uint32_t)changelog_latest_seq();
	record->change.seq = changelog_latest_seq();
	record->change.last_ns = now;
	wake();
	if (changelog_watcher)
		changelog_watcher(id, hash);
	return existed;
}

static void note_entry(uint64_t dir, const char *name, bool moved)
{
	struct stored_change record;

	change_renew(dir, entry_hash(name), &record);
	record.change.name_len = (uint32_t)strlen(name);
	record.change.moved = moved;
	memcpy(record.name, name, record.change.name_len);
	change_put(&record);
}

void changelog_note_entry(uint64_t dir, const char *name)
{
	note_entry(dir, name, false);
}

void changelog_note_uncovered(uint64_t dir, const char *name)
{
	note_entry(dir, name, true);
}

bool lacks_backing(const struct inode *inode)
{
	return S_ISREG(inode->attr.mode) && !(inode->flags & INODE_BACKED);
}

static void note_if_torn(struct change *change, const struct inode *inode)
{
	const struct file *file = file_find(change->id);

	if (lacks_backing(inode) && inode->attr.version != change->closed_version &&
	    !(file && (file->nr_writable || file->in_order)))
		change->torn_seq = (uint32_t)change->seq;
}

bool changelog_are_in_order(const struct inode *inode)
{
	struct stored_change record;

	return change_get(inode->attr.ino, 0, &record) && !record.change.torn_seq &&
	       !is_of_earlier_daemon(&record.change) && !(inode->flags & INODE_STOPPED);
}

/* A rename is noted before it alters the inode, so the first note sees the old name. */
void changelog_note_inode(uint64_t ino)
{
	struct stored_change record;
	struct change *change = &record.change;
	const int64_t since_ns = change_renew(ino, 0, &record) ? change->first_ns : 1;
	struct inode inode;

	if (inode_get(ino, &inode)) {
		change->removed_ns = change->removed_ns ? change->removed_ns : change->last_ns;
		change_put(&record);
		return;
	}
	if (!change->place)
		change->place = place_of(inode.attr.parent, inode.name);
	change->moved |= change->place != place_of(inode.attr.parent, inode.name);
	note_if_torn(change, &inode);
	if (lacks_backing(&inode) && inode.attr.nlink && (inode.attr.size || inode.flags & INODE_UNSETTLED) &&
	    inode.attr.version != change->closed_version && !file_count_writable(ino)) {
		change->closed_version = inode.attr.version;
		change->closes++;
		change->closed_seq = change->seq;
		change->closed_ns = change->last_ns;
		/*
		 * A close gets here after its call has returned, so it may have been as early as the last write. That
		 * is before the first note if the file was excluded until now.
		 */
		if (!change->first_closed_ns)
			change->first_closed_ns = MIN(change->last_ns, MAX(since_ns, inode.mtime_set_ns));
	}
	change_put(&record);
}

bool changelog_has_entry(uint64_t dir, const char *name)
{
	struct stored_change record;

	return change_get(dir, entry_hash(name), &record);
}

void changelog_collected(void)
{
	home.woken = false;
}

void changelog_wake_again(void)
{
	struct db_bytes key, value;

	home.woken = false;
	if (db_seek(DB_CHANGES, (struct db_bytes){ 0 }, &key, &value) != -ENOENT)
		wake();
}

void changelog_recover(void)
{
	home.running = true;
	changelog_wake_again();
}

void changelog_stop(void)
{
	home.running = false;
}
