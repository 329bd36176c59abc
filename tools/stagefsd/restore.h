/*
 * Making a node's store from its second copy, or bringing one up to date that a stand-in has outdated. `up` has a
 * helper (helper.h) do it on the node's host, and another on its partner's. Each order has "do":
 *
 *   open    options, "address", and "lends" or "epoch" or both; it gives its "port"
 *   fetch   a "secret", the helpers' "table", its own "index" there and its "lender"'s; it fetches the copy
 *   load    it makes the database, and flushes the store
 *   note    it adds a "lineage" to the store that lends, so that the node's old store is refused from now on
 *   finish  it gives the store its epoch, with which that counts; then it ends
 *   wait    nothing more. Any answer may be "busy", and this then follows
 *
 * Until "finish" a new store is hidden by its mark and an old one still outdated, so any step may be cut short.
 */
#ifndef STAGEFS_STAGEFSD_RESTORE_H
#define STAGEFS_STAGEFSD_RESTORE_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* Passes an order on to the helper, and starts that for the first. */
int order_restore(const json_t *order, json_t *answer, struct reason *why);
/* Carries it out, in the helper. */
int order_restore_here(const json_t *order, json_t *answer, struct reason *why);
/* Has the helper, if there is one, remove what it has begun and end. In the helper this does not return. */
void restore_undo(void);

#endif
