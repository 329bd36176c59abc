/*
 * The kernel counts a reply's timeouts from when the asking thread runs again (fuse_change_entry_timeout), which on a
 * crowded node may be long after the lease has ended. So each reply with a timeout is followed until it has arrived:
 * until the thread asks again, or /proc shows that it has moved on.
 *
 * The attributes in a late reply are dropped. A name cannot be: that needs the directory's lock, and cuts off whoever
 * is inside it. But the kernel checks a directory's permissions before it uses any name there. So once such a name
 * should have expired, its directory's attributes are no longer cached, and each request for them checks the name.
 */
#ifndef STAGEFS_FUSE_ARRIVAL_H
#define STAGEFS_FUSE_ARRIVAL_H

#include "fs/fuse/device.h"
#include "fs/fuse/request.h"

/* Only the last two wait. */

void arrival_start(struct features features);

/* Before a reply whose timeouts were reckoned after `began_ns`. They are cleared if the thread cannot be followed. */
void arrival_expect_entry(const struct fuse_request *request, const char *name, struct fuse_entry_out *entry,
			  int64_t began_ns);
void arrival_expect_attr(const struct fuse_request *request, struct fuse_attr_out *attr, int64_t began_ns);
/* Before each request is carried out. */
void arrival_note_request(const struct fuse_request *request);
/* Before the reply to this kernel's own removal; and to its rename, which takes the name's timeout along. */
void arrival_removed(uint64_t dir_id, const char *name);
void arrival_renamed(uint64_t dir_id, const char *name, uint64_t new_dir_id, const char *new_name, bool exchange);
/* Deals with all that is late by now, in case the daemon is behind with its timers. */
void arrival_catch_up(void);
/* Until when the kernel may cache the attributes of `node_id`: `until_ns` at most. */
int64_t arrival_cache_until_ns(uint64_t node_id, int64_t until_ns);

/* Before the kernel is given the attributes of `node_id`: returns once it has no wrong entry in that directory. */
void arrival_check_directory(uint64_t node_id);
/* As notify_drop_attr(), and no reply that is under way can bring them back. */
void arrival_drop_attr(uint64_t ino);

#endif
