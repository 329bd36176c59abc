#include "fs/meta/xattr.h"

#include <endian.h>
#include <linux/limits.h>
#include <string.h>

#include "fs/db/db.h"

struct xattr_key {
	uint64_t ino_be;
	char name[XATTR_NAME_MAX];
};

static struct db_bytes make_key(struct xattr_key *key, uint64_t ino, const void *name, size_t name_len)
{
	key->ino_be = htobe64(ino);
	memcpy(key->name, name, name_len);
	return (struct db_bytes){ key, sizeof(key->ino_be) + name_len };
}

int xattr_get(uint64_t ino, const char *name, struct db_bytes *value)
{
	struct xattr_key key;

	return db_get(DB_XATTRS, make_key(&key, ino, name, strlen(name)), value);
}

void xattr_delete(uint64_t ino, const char *name)
{
	struct xattr_key key;

	db_delete(DB_XATTRS, make_key(&key, ino, name, strlen(name)));
}

void xattr_put(uint64_t ino, const char *name, const void *value, size_t len)
{
	struct xattr_key key;

	db_put(DB_XATTRS, make_key(&key, ino, name, strlen(name)), (struct db_bytes){ value, len });
}

int xattr_find_name(uint64_t ino, bool next, struct db_bytes *name)
{
	struct db_bytes found, value;
	struct xattr_key key;
	const int err = next ? db_next(DB_XATTRS, &found, &value)
			     : db_seek(DB_XATTRS, make_key(&key, ino, "", 0), &found, &value);

	if (err)
		return err;
	*name = (struct db_bytes){ (const char *)found.data + sizeof(ino), found.len - sizeof(ino) };
	return db_key_first(found) == ino && name->len <= XATTR_NAME_MAX ? 0 : -ENOENT;
}

void xattr_delete_all(uint64_t ino)
{
	struct xattr_key key;
	struct db_bytes name;

	while (!xattr_find_name(ino, false, &name))
		db_delete(DB_XATTRS, make_key(&key, ino, name.data, name.len));
}
