#include "fs/meta/names/entry.h"

#include <endian.h>
#include <sodium.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/cluster/job.h"
#include "fs/db/db.h"
#include "fs/meta/coherence/lease.h"

_Static_assert(JOB_ID_BYTES == crypto_shorthash_siphash24_KEYBYTES, "the job's id keys the hash");

uint64_t entry_hash(const char *name)
{
	uint64_t hash;

	crypto_shorthash_siphash24((uint8_t *)&hash, (const uint8_t *)name, strlen(name), job.id);
	return MAX(le64toh(hash) >> 1, FIRST_COOKIE);
}

uint32_t entry_node(uint64_t dir, uint64_t hash)
{
	(void)hash;
	return ino_home(dir);
}

int entry_copy_name(char *name, const void *bytes, size_t len)
{
	if (len > NAME_BYTES)
		return -ENAMETOOLONG;
	if (!len || memchr(bytes, '\0', len) || memchr(bytes, '/', len))
		return -EINVAL;
	memcpy(name, bytes, len);
	name[len] = '\0';
	return strcmp(name, ".") != 0 && strcmp(name, "..") != 0 ? 0 : -EINVAL;
}

int entry_get(uint64_t dir, const char *name, struct entry *entry)
{
	struct db_key key = db_key(dir, entry_hash(name));
	size_t name_len = strlen(name);
	struct db_bytes value;

	if (!db_get(DB_ENTRIES, DB_BYTES(key), &value))
		return -ENOENT;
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

bool entry_none_in(uint64_t dir)
{
	struct db_bytes value;
	uint64_t hash;

	return !db_seek_within(DB_ENTRIES, dir, 0, &hash, &value);
}

int entry_list(const struct list_req *req, uint32_t node, void *out, size_t out_cap, size_t *out_len)
{
	struct db_key start = db_key(req->dir, req->cookie + 1);
	struct db_bytes key, value;
	uint32_t count = 0;

	for (bool more = db_seek(DB_ENTRIES, DB_BYTES(start), &key, &value);
	     more && db_key_first(key) == req->dir && count < req->most; more = db_next(DB_ENTRIES, &key, &value)) {
		struct listed listed;
		struct entry entry;
		char *at = (char *)out + *out_len;

		if (value.len <= sizeof(entry) || value.len > sizeof(entry) + NAME_BYTES)
			return -EIO;
		memcpy(&entry, value.data, sizeof(entry));
		listed = (struct listed){ entry.ino, db_key_second(key), entry.type, value.len - sizeof(entry), false };
		if (*out_len + sizeof(listed) + listed.name_len > out_cap)
			break;
		listed.leased =
			req->with_leases && lease_grant_name(req->dir, listed.cookie, S_ISDIR(entry.type), node);
		memcpy(at, &listed, sizeof(listed));
		memcpy(at + sizeof(listed), (const char *)value.data + sizeof(entry), listed.name_len);
		*out_len += sizeof(listed) + listed.name_len;
		count++;
	}
	return (int)count;
}
