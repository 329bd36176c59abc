/*
 * Encrypts the pipes of a launcher with {host} that would carry them over the network in clear, as srun and rsh do. The
 * job's secret travels there, and so do commands with their paths.
 *
 * As for a tunnel (tunnel.h), our public key goes on the command line, and stagefsd prints its own. From then on, a
 * process at each end turns what passes into lines of libsodium's secret stream. Everything here blocks.
 */
#ifndef STAGEFS_CONTROL_SEALED_H
#define STAGEFS_CONTROL_SEALED_H

#include "fs/cluster/launcher.h"

/* As launcher_start(), which is all that it does for any other launcher. */
int sealed_start(const struct launch *launch, struct child *child);

/*
 * stagefsd's side, given what follows ARGUMENT_SEALED. Returns the argument to go on with, once standard input and
 * output are in clear; or NULL, after saying why.
 */
const char *sealed_accept(const char *invitation);

#endif
