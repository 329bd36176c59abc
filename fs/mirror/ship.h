/*
 * Keeps this node's second copy current, or else on record as out of date (editions.h): only then does anything pass
 * the gate. The partner is brought up to date at the start, and whenever the link has ended. For fibers.
 */
#ifndef STAGEFS_MIRROR_SHIP_H
#define STAGEFS_MIRROR_SHIP_H

#include "fs/net/rpc.h"

/* Straight after rpc_start(). */
void ship_start(void);
/* After db_close(): sends the last commits. The copy is never given up after this. */
void ship_stop(void);

/*
 * Calls the partner. Returns 0 if it has taken the call, or if the copy is on record as out of date, so that a later
 * mirror_catch_up_data() makes up for it. After -EIO, nothing that depends on the call may be acknowledged.
 */
int mirror_send(uint32_t op, struct rpc *call);
/* False if mirror_send() would send nothing, and return 0. Does not wait. */
bool mirror_is_linked(void);

/*
 * If set, sends the data that the partner lacks. It runs after the names, on every new link. A copy that was current
 * stays so meanwhile. It must return soon once link_id() has changed, since mirror_send() may wait for its next run.
 */
extern int (*mirror_catch_up_data)(void);

enum protection {
	PROTECTED,
	CATCHING_UP,
	UNPROTECTED,
	CUT_OFF, /* the same, and changes are refused: see gate.h */
};

/* `err` is why the partner last failed: -EHOSTDOWN if it could not be reached. Does not wait. */
enum protection mirror_protection(int *err);
bool mirror_is_protected(void);
/* Returns 0, or why the attempt to bring the partner up to date has failed. */
int mirror_await_protected(void);

#endif
