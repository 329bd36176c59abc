/*
 * A daemon for a fuzzer: node 0 of two, with a store, its port and its control socket. Node 1 refuses connections.
 *
 * It runs in a child, which is replaced from time to time, since requests leave locks and waiting fibers behind. It has
 * no mount and no worker, dials no other address, and neither stops nor signals anything: no input reaches beyond its
 * own store.
 */
#ifndef STAGEFS_TESTS_FUZZ_DAEMON_H
#define STAGEFS_TESTS_FUZZ_DAEMON_H

#include <sys/socket.h>

#include "fs/control/names.h"
#include "tests/fuzz/fuzz.h"

/* A request may rightly wait for ever, so after this long the input goes on without its answer. */
#define PATIENCE_NS (30 * NS_PER_MS)
/* For what must be answered. */
#define DEADLINE_NS (20 * NS_PER_S)

/* Made anew for each input: the directory /NAME, which holds "a" with some data, the directory "b" and the link "c". */
struct playground {
	char name[16];
	uint64_t dir, file, subdir, link;
};

#define NR_NODES 2

extern struct sockaddr_storage node_addresses[NR_NODES];
extern struct daemon_name control_name;

/* Runs `play` on the child's main thread, and takes over its coverage. `play` returns false if it left a request. */
void daemon_play(bool (*play)(struct input *input, const struct playground *ground), const uint8_t *data, size_t size);

#endif
