/* The fabric transport, on libfabric. A build without libfabric's headers has no_fabric.c in its place. */
#ifndef STAGEFS_NET_FABRIC_H
#define STAGEFS_NET_FABRIC_H

#include "fs/net/conn.h"
#include "fs/net/rpc.h"

/* As rpc_use_fabric(). */
int fabric_open(const struct sockaddr_storage *address, const struct transport **transport, struct reason *why);
/* Calls `fn` with the name of each provider that could carry a job, best first. Opens none. Not in a fiber. */
int fabric_list_providers(void (*fn)(void *arg, const char *name), void *arg, struct reason *why);
/* Fills in the members that are the fabric's. */
void fabric_count(struct rpc_counts *counts);

#endif
