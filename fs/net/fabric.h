/* The fabric transport, on libfabric. A build without libfabric's headers has no_fabric.c in its place. */
#ifndef STAGEFS_NET_FABRIC_H
#define STAGEFS_NET_FABRIC_H

#include <sys/socket.h>

#include "fs/net/conn.h"

/* As rpc_use_fabric(). */
int fabric_open(const struct sockaddr_storage *address, bool optional, const struct transport **transport,
		struct reason *why);
/* Calls `fn` with the name of each provider that could carry a job, best first. Opens none. Not in a fiber. */
int fabric_list_providers(void (*fn)(void *arg, const char *name), void *arg, struct reason *why);

struct fabric_counts {
	const char *provider;	    /* libfabric's; NULL on tcp, where the rest is 0 */
	uint64_t messages, dropped; /* that arrived: with a valid token, and without */
	uint64_t rma_bytes;	    /* that this node has read */
};

void fabric_count(struct fabric_counts *counts);

#endif
