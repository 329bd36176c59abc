/*
 * Spreads the entries of a directory that many nodes change over all nodes, by ranges of their hashes.
 *
 * A directory splits once, and wholly or not at all. Its home holds up changes, and sends each node a copy of its range
 * and the leases on those names. Setting INODE_SPLIT then turns the copies into the true entries. Nodes learn of that
 * only from home, and only afterwards, so a shard that is asked needs no other proof. If a node is lost, full or slow,
 * home lets changes go on, and has the copies dropped. Home's own record of a shard is written first and deleted last,
 * so that a restart finds what is left to do.
 */
#ifndef STAGEFS_META_NAMES_SPLIT_H
#define STAGEFS_META_NAMES_SPLIT_H

#include "fs/proto/names.h"

/* Registers the handlers, and reads which directories are split. */
int split_serve(void);
/* Starts to finish what an earlier run has left. */
void split_recover(void);

/* After a step has been committed here: may start a split, or end that of a removed directory. Does not wait. */
void split_consider(const struct step *step, const struct txn_req *req);

#endif
