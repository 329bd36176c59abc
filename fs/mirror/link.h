/*
 * The link by which a node's database reaches its partner: first all records, and from then on every commit. Commits
 * are gathered while a parcel is under way, and whoever waits for one sends the next. A link that has failed once is
 * never taken up again: a new one sends everything. For fibers.
 */
#ifndef STAGEFS_MIRROR_LINK_H
#define STAGEFS_MIRROR_LINK_H

#include "fs/base/util.h"

enum link_state {
	LINK_DOWN,
	LINK_WANTED,  /* there is none, but it is worth waiting for the next */
	LINK_OPENING, /* the records are on their way */
	LINK_UP,
};

/* `ended` is called whenever the state becomes LINK_DOWN or LINK_WANTED, and must not wait. */
void link_start(void (*ended)(void));

/* These do not wait. */

enum link_state link_state(void);
/* Changes whenever a link begins or ends. */
uint64_t link_id(void);
/* Counts the commits so far. What the database held at the start is one. */
uint64_t link_commits(void);
/* Whether the partner has that many. */
bool link_has(uint64_t commits);
void link_break(int err);
/* Why the last link broke. */
int link_error(void);
void link_want(void);

/* These wait. */

/* Sends a parcel if that is the caller's turn, and else waits for one to arrive, or for the state to change. */
void link_advance(void);
/* Begins a link, and returns when the partner has all records. */
int link_open(void);
/* Gives the copy its edition, behind all commits so far. */
int link_set_edition(uint64_t edition);
/* Has the partner look at its journal. */
void link_probe(void);

#endif
