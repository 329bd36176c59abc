/* Finding names, for the other files of the client. */
#ifndef STAGEFS_DATA_FIND_H
#define STAGEFS_DATA_FIND_H

#include "fs/data/vfs.h"

/* The entry alone, from the cache or its node. */
int find_entry(uint64_t dir, const char *name, struct lookup_rep *entry);
int check_name(const char *name);

#endif
