/* Extended attributes, at their inode's home. */
#ifndef STAGEFS_META_XATTR_H
#define STAGEFS_META_XATTR_H

#include "fs/db/db.h"

/* Names that start so are the daemon's own: they are not listed, and setting one changes no time. */
#define XATTR_PRIVATE "stagefs."

void xattr_serve(void);

bool xattr_get(uint64_t ino, const char *name, struct db_bytes *value);
/* These three work within a change of the database. */
void xattr_put(uint64_t ino, const char *name, const void *value, size_t len);
void xattr_delete(uint64_t ino, const char *name);
void xattr_delete_all(uint64_t ino);

#endif
