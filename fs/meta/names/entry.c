#include "fs/meta/names/entry.h"

#include <endian.h>

#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/meta/coherence/lease.h"
#include "fs/meta/inode.h"
#include "fs/meta/names/shard.h"
#include "fs/proto/backing.h"

int entry_get(uint64_t dir, const char *name, struct entry *entry)
{
	const uint64_t hash = entry_hash(name);
	struct db_key key = db_key(dir, hash);
	size_t name_len = strlen(name);
	struct db_bytes value;
	int err = shard_check(dir, hash);

	if (err || (err = db_get(DB_ENTRIES, DB_BYTES(key), &value)))
		return err;
	if (value.len != sizeof(*entry) + name_len ||
	    memcmp((const char *)value.data + sizeof(*entry), name, name_len) != 0)
		return -ENOSPC;
	memcpy(entry, value.data, sizeof(*entry));
	return 0;
}

void entry_set(uint64_t dir, const char *name, struct entry entry)
{
	struct db_key key = db_key(dir, entry_hash(name));
	size_t name_len = strlen(name);
	struct {
		struct entry entry;
		char name[NAME_BYTES + 1];
	} record = { .entry = entry };

	memcpy(record.name, name, name_len + 1);
	if (entry.ino)
		db_put(DB_ENTRIES, DB_BYTES(key), (struct db_bytes){ &record, sizeof(entry) + name_len });
	else
		db_delete(DB_ENTRIES, DB_BYTES(key));
}

uint64_t entry_range_end(uint64_t dir)
{
	return shard_first(held_as_shard(dir) ? job.self + 1 : job.nr_nodes, job.nr_nodes);
}

int entry_check_empty(uint64_t dir)
{
	struct db_bytes value;
	uint64_t hash = held_as_shard(dir) ? shard_first(job.self, job.nr_nodes) : 0;
	const int err = db_seek_within(DB_ENTRIES, dir, hash, &hash, &value);

	return err || hash >= entry_range_end(dir) ? unless_absent(err) : -ENOTEMPTY;
}

int entry_list(const struct list_req *req, struct rpc *call, bool leases_own, bool *ends, uint64_t *cookie)
{
	const uint64_t end = entry_range_end(req->dir);
	struct db_key start = db_key(req->dir, req->cookie + 1);
	struct db_bytes key, value;
	uint32_t count = 0;
	int err = db_seek(DB_ENTRIES, DB_BYTES(start), &key, &value);

	for (; !err && db_key_first(key) == req->dir && db_key_second(key) < end && count < req->most;
	     err = db_next(DB_ENTRIES, &key, &value)) {
		struct listed listed;
		struct entry entry;
		char *at = (char *)call->out + call->out_len;

		if (value.len <= sizeof(entry) || value.len > sizeof(entry) + NAME_BYTES)
			return -EIO;
		memcpy(&entry, value.data, sizeof(entry));
		listed = (struct listed){ entry.ino, db_key_second(key), entry.type, value.len - sizeof(entry), false };
		if (call->out_len + sizeof(listed) + listed.name_len > call->out_cap)
			break;
		listed.leased = req->with_leases && (!leases_own || home_is_here(entry.ino)) &&
				lease_grant_name(req->dir, listed.cookie, S_ISDIR(entry.type), call->from);
		memcpy(at, &listed, sizeof(listed));
		memcpy(at + sizeof(listed), (const char *)value.data + sizeof(entry), listed.name_len);
		call->out_len += sizeof(listed) + listed.name_len;
		*cookie = listed.cookie;
		count++;
	}
	*ends = err || db_key_first(key) != req->dir || db_key_second(key) >= end;
	return unless_absent(err) ? err : (int)count;
}

int entry_import(uint64_t dir, const char *name)
{
	struct inode inode;
	struct entry entry;
	int err = backing_hooks ? inode_get(dir, &inode) : -ESTALE;

	if (err || !(inode.flags & INODE_UNLISTED))
		return err == -ESTALE ? 0 : err;
	err = name ? entry_get(dir, name, &entry) : -ENOENT;
	if (err == -ENOENT)
		return backing_hooks->import(dir, name);
	return err == -EIO ? err : 0;
}
