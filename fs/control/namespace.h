/*
 * A job's own mount namespace on a host. `stagectl run` needs one to show the cache at the backing directory's path,
 * and to mount where fusermount3 cannot. The daemons stay outside it, and hold it open.
 *
 * All of a host's ranks join the same one: MPI copies between ranks only where each may trace the other, and that ends
 * at the border of a user namespace.
 */
#ifndef STAGEFS_CONTROL_NAMESPACE_H
#define STAGEFS_CONTROL_NAMESPACE_H

#include "fs/control/json.h"
#include "fs/control/names.h"

#define NAMESPACE_LIBRARY "libstagefs-enter.so"

/* Names this boot of this machine, which no other shares. */
const char *boot_id(void);
/* The inode of one of our namespaces ("mnt", "user"), or 0. */
int64_t namespace_inode(const char *kind);

/*
 * Asks the job's daemons on this host "namespace", and gives the reply of the one that has our mount namespace as its
 * own or as the job's. Failing that, and unless `exact`, it gives any. `args` is borrowed, and may be NULL. Blocks.
 */
int namespace_find(const struct tag *tag, json_t *args, bool exact, json_t **reply, struct reason *why);
/* Moves this process, which has one thread, into the namespace of such a reply, if it names one. Leaves it in "/". */
int namespace_join(const json_t *reply, struct reason *why);

#endif
