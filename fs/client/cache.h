/*
 * The names, absent names, listings and attributes that this node holds leases on. Nothing here waits, bar
 * cache_extend(), cache_borrow() and the handler of recalls.
 *
 * A recall can overtake the reply that granted the lease. So a request takes a stamp before it is sent, and its
 * reply is cached only if nothing has been recalled or changed under that key since.
 */
#ifndef STAGEFS_CLIENT_CACHE_H
#define STAGEFS_CLIENT_CACHE_H

#include "fs/client/vfs.h"
#include "fs/net/rpc.h"

struct cache_stamp {
	uint64_t serial;
	int64_t until_ns; /* when a lease that is asked for now would end */
	bool is_brief;	  /* no term extends it */
	uint64_t nr_news; /* see dir_count_news() */
	bool is_borrowed; /* from `lender`, through relays */
	bool is_popular;  /* they have had the same question from others */
	uint32_t lender;
};

void cache_serve(void);
struct cache_stamp cache_stamp(void);

/*
 * Before a look at that part of the inode (struct lease_key): keeps its lease going, if there is one. Returns false if
 * it leaves that to end instead, since many nodes share it and the next is to be borrowed.
 */
bool cache_extend(uint64_t ino, uint64_t part);

/* Whether many nodes are likely to ask `node` about that part of an inode, and the answer to last. */
bool cache_would_borrow(uint32_t node, struct lease_key key);
/*
 * If so, asks relays (relay.h). Returns whether they have answered; if not, the caller asks `node`. In both cases it
 * takes the stamp.
 */
bool cache_borrow(uint32_t node, struct lease_key key, uint32_t op, struct rpc *call, struct cache_stamp *stamp,
		  int *result);

/* found->attr_until_ns is 0 if a directory's times may be out of date. */
bool cache_get_attr(uint64_t ino, struct found *found);
/* Names the present lease on the attributes, which a change of an extended attribute ends too. 0 without one. */
uint64_t cache_attr_lease(uint64_t ino);
/* Fills in `found` from the reply, and caches it if it may. */
void cache_put_attr(const struct attr_rep *rep, struct cache_stamp stamp, struct found *found);
void cache_drop_attr(uint64_t ino);
/* The same, after a change that needs no recall, of which relays may not know yet. */
void cache_doubt_attr(uint64_t ino);
/* Of a directory; with a split one's times goes its link count. */
void cache_drop_times(uint64_t dir);
/* Shows this node's change of a directory in its times. */
void cache_touch_dir(uint64_t dir, int64_t time_ns);

/* An absent name has inode 0. */
bool cache_get_name(uint64_t dir, const char *name, struct lookup_rep *entry);
/* What the name last was, lease or not. */
bool cache_guess_name(uint64_t dir, const char *name, struct lookup_rep *entry);
void cache_put_name(uint64_t dir, const char *name, const struct lookup_rep *entry, struct cache_stamp stamp);
/* Stops believing the name. A recall of it still reaches the kernel until `kernel_until_ns`, unless that is 0. */
void cache_drop_name(uint64_t dir, const char *name, int64_t kernel_until_ns);
int64_t cache_kernel_keeps_until_ns(uint64_t dir, const char *name);
/* Around the kernel's own change in the directory: meanwhile it is lent names there only briefly. */
void cache_begin_change(uint64_t dir);
void cache_end_change(uint64_t dir);

/* As vfs_list(), or -ENODATA. */
int cache_list(uint64_t dir, uint64_t cookie, struct dir_entry *entries, size_t most);
/* As cache_attr_lease(). */
uint64_t cache_listing_lease(uint64_t dir);
/* Keeps a leased answer to `req` if it is the first piece, or goes on from the last. */
void cache_put_listing(const struct list_req *req, const struct dir_entry *entries, size_t count, bool ends,
		       struct cache_stamp stamp);
void cache_drop_listing(uint64_t dir);

#endif
