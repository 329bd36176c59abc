/* The start of a directory's listing, or all of it, in memory. Nothing here waits. */
#ifndef STAGEFS_CLIENT_LISTING_H
#define STAGEFS_CLIENT_LISTING_H

#include "fs/client/vfs.h"

/* Zeroed, it is empty. */
struct listing_copy {
	struct listing_row *rows;
	char *names;
	size_t nr_rows, names_bytes;
	bool ends;
};

/* Where the next entries would go on from. */
uint64_t listing_last_cookie(const struct listing_copy *listing);
void listing_append(struct listing_copy *listing, const struct dir_entry *entries, size_t count);
/* As vfs_list(), but -ENODATA if it does not reach so far. */
int listing_read(const struct listing_copy *listing, uint64_t cookie, struct dir_entry *entries, size_t most);
size_t listing_bytes(const struct listing_copy *listing);
void listing_free(struct listing_copy *listing);

#endif
