/*
 * What stagectl and a stagefsd that it has launched say to each other over the launcher's pipes. Each message is a line
 * with a mark, so that login banners and other chatter can be told from it. The daemon speaks first; then it answers
 * each order, named by "step", with its results or with "error".
 *
 *   (none)   the daemon gives its versions
 *   discover for --resume: options; it lists the kept stores in sight, and says whether their job runs on this host
 *   ask      it passes a request on to a daemon of that job
 *   leave    it is not needed, since its node runs; it exits
 *   restore  for --resume with two copies: it helps to make a store from its second copy (tools/stagefsd/restore.h)
 *   prepare  options and node number; it checks the host, makes the mount point, lists addresses and kept stores
 *   open     job ID and address; it opens the store and gives its port
 *   join     the secret and the node table; it serves, reaches its neighbours, and mounts
 *   commit   the job's record; from here on, the end of its input no longer undoes the start
 *   abort    it undoes everything, and exits without an answer
 *   clear    in place of all these: it clears up after a daemon that is gone
 */
#ifndef STAGEFS_CONTROL_STARTUP_H
#define STAGEFS_CONTROL_STARTUP_H

#include "fs/cluster/options.h"
#include "fs/control/json.h"

#define MARK_ORDER "@stagectl "
#define MARK_ANSWER "@stagefsd "

/* stagefsd's arguments: to be started as above, and to pass its pipes on to the control socket of TAG-NODE. */
#define ARGUMENT_NODE "--node"
#define ARGUMENT_RELAY "--relay="
/* To launch further nodes (fs/launch), and to wait on a port to be told which of these it is to be (tunnel.h). */
#define ARGUMENT_HUB "--hub"
#define ARGUMENT_MEET "--meet="
/* Before any of the first three: to have its pipes encrypted (sealed.h). */
#define ARGUMENT_SEALED "--sealed="

/* How long "discover" may wait for daemons on its host that are stopped. */
#define DISCOVER_NS (9 * NS_PER_S)

/* What a launched stagefsd says first. */
json_t *greeting(void);
/* Takes over the reference. Blocks. */
void answer_send(int fd, json_t *answer);
/* The names of the hosts in a record's "nodes". */
json_t *record_hosts(const json_t *record);
/* And to make a trial for `stagectl doctor`, whose result it prints as a line that starts with the mark. */
#define ARGUMENT_PROBE "--probe"
#define PROBE_MARK "stagefs-probe "

json_t *options_to_json(const struct job_options *options);
int options_from_json(const json_t *value, struct job_options *options, struct reason *why);

/* A row of `status` for a node that does not answer. It has every field, so a node that does answer fills one in. */
json_t *down_node_row(uint32_t node, const char *host, int64_t pid);

json_t *json_hex(const uint8_t *bytes, size_t len);
/* Fails unless the member holds exactly `len` bytes. */
bool json_get_hex(const json_t *object, const char *key, uint8_t *bytes, size_t len);

#endif
