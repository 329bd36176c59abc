/*
 * The names and attributes that this node holds leases on. Nothing here waits, bar the handler of recalls.
 *
 * A recall can overtake the reply that granted the lease. So a request takes a stamp before it is sent, and its
 * reply is cached only if nothing has been recalled or changed under that key since.
 */
#ifndef STAGEFS_CLIENT_CACHE_H
#define STAGEFS_CLIENT_CACHE_H

#include "fs/client/vfs.h"

struct cache_stamp {
	uint64_t serial;
	int64_t until_ns; /* when a lease that is asked for now would end */
};

void cache_serve(void);
struct cache_stamp cache_stamp(void);

/* found->attr_until_ns is 0 if a directory's times may be out of date. */
bool cache_get_attr(uint64_t ino, struct found *found);
/* Fills in `found` from the reply, and caches it if it may. */
void cache_put_attr(const struct attr_rep *rep, struct cache_stamp stamp, struct found *found);
void cache_drop_attr(uint64_t ino);
/* Shows this node's change of a directory in its times. */
void cache_touch_dir(uint64_t dir, int64_t time_ns);

bool cache_get_name(uint64_t dir, const char *name, struct lookup_rep *entry);
/* What the name last was, lease or not. */
bool cache_guess_name(uint64_t dir, const char *name, struct lookup_rep *entry);
void cache_put_name(uint64_t dir, const char *name, const struct lookup_rep *entry, struct cache_stamp stamp);
/* Stops believing the name. With `kernel_keeps`, a recall of it still reaches the kernel for a while. */
void cache_drop_name(uint64_t dir, const char *name, bool kernel_keeps);

#endif
