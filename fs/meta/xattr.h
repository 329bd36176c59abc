/* The records of extended attributes, at their inode's home. Nothing here waits. */
#ifndef STAGEFS_META_XATTR_H
#define STAGEFS_META_XATTR_H

#include "fs/db/db.h"

int xattr_get(uint64_t ino, const char *name, struct db_bytes *value);
/* Finds the inode's first attribute, or with `next` the one after the last found. */
int xattr_find_name(uint64_t ino, bool next, struct db_bytes *name);
/* These three work within a change of the database. */
void xattr_put(uint64_t ino, const char *name, const void *value, size_t len);
void xattr_delete(uint64_t ino, const char *name);
void xattr_delete_all(uint64_t ino);

#endif
