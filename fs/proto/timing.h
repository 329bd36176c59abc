/* How long leases and sessions last. Homes and clients must agree on these. */
#ifndef STAGEFS_PROTO_TIMING_H
#define STAGEFS_PROTO_TIMING_H

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define LONGEST_LEASE_NS (2 * NS_PER_S)
/* Outwaiting a lost holder takes only a part of the timeout. */
#define LEASE_NS MIN(LONGEST_LEASE_NS, job.timeout_ns / 4)
/* How long a kernel may keep a name in a busy directory, and how long after giving it one we assume that it has let go.
 */
#define KERNEL_NAME_NS (50 * NS_PER_MS)
#define KERNEL_LETS_GO_NS (2 * KERNEL_NAME_NS)
/* A directory that has not changed for so long is quiet: its listing and its absent names are worth leases. */
#define QUIET_NS (100 * NS_PER_MS)

/* Shorter than the silence after which a call to the node fails. */
#define SESSION_LEASE_NS (job.timeout_ns / 4 * 3)
#define SESSION_RENEW_NS (job.timeout_ns / 4)

#endif
