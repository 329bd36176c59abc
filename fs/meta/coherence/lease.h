/*
 * Who may cache an inode's attributes, a name, its absence or a listing, as their home records it.
 *
 * A holder counts a lease from when it asked, and home from when it granted, so home always outwaits it. A change
 * first bars what it will alter: that recalls every lease, and grants none until the change is done. Until then,
 * a holder can have its leases extended (term.h). Where a `node` is granted one, that may be any holder's number.
 */
#ifndef STAGEFS_META_COHERENCE_LEASE_H
#define STAGEFS_META_COHERENCE_LEASE_H

#include "fs/proto/timing.h"

struct lease;

void lease_start(void);
/*
 * The hook hears of each holder of attributes that a bar leaves out or gets no answer from, or whose lease is
 * forgotten. It must not wait.
 */
void lease_on_unanswered(void (*hook)(uint64_t ino, uint32_t node, int64_t until_ns));

/* Each returns whether `node` may cache. */
bool lease_grant_attr(uint64_t ino, uint32_t node);
/* A directory's times change with each entry, while every path through it needs only its other attributes. */
bool lease_grant_times(uint64_t dir, uint32_t node);
bool lease_grant_listing(uint64_t dir, uint32_t node);
bool lease_grant_name(uint64_t dir, uint64_t hash, bool of_directory, uint32_t node);
/*
 * Makes `node` a holder even of a barred name: for the name that the barring change gives it. The lease is never
 * extended, since the maker of a name seldom looks it up, and whoever removes it would have to recall it.
 */
void lease_force_name(uint64_t dir, uint64_t hash, uint32_t node, int64_t for_ns);
/* The inode's record changes, if only in what needs no recall. Holders see that within LEASE_NS. */
void lease_outdate_attr(uint64_t ino, bool is_gone);
/* Whether names in `dir` are recalled too often to be worth caching. */
bool lease_is_contended(uint64_t dir);
/* Of that part of the inode (struct lease_key). It is lent if a relay holds it, and popular in both cases. */
bool lease_has_many_holders(uint64_t ino, uint64_t part);
bool lease_is_lent(uint64_t ino, uint64_t part);
bool lease_is_popular(uint64_t ino, uint64_t part);

/* These wait. `origin`, or NO_NODE, asked for the change and drops its own copy: it is not called, and stays a holder.
 */
struct lease *lease_bar_attr(uint64_t ino, uint32_t origin);
struct lease *lease_bar_times(uint64_t dir, uint32_t origin);
struct lease *lease_bar_listing(uint64_t dir, uint32_t origin);
struct lease *lease_bar_name(uint64_t dir, uint64_t hash, const char *name, uint32_t origin);
/*
 * Grants and extends no lease on any name in `dir`, and recalls none. `take` hears for how long each of them may last,
 * as lease_force_name() counts that, and must not wait. Nor does this.
 */
struct lease *lease_bar_names(uint64_t dir, void (*take)(void *arg, uint64_t hash, uint32_t node, int64_t for_ns),
			      void *arg);
void lease_unbar(struct lease *lease);

#endif
