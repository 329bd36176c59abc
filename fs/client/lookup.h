/* Finding names, for the other files of the client. */
#ifndef STAGEFS_CLIENT_LOOKUP_H
#define STAGEFS_CLIENT_LOOKUP_H

#include "fs/client/vfs.h"

/* The entry alone, from the cache or its node. */
int find_entry(uint64_t dir, const char *name, struct lookup_rep *entry);
int check_name(const char *name);

#endif
