/* One node's file system: a client, a metadata server and a storage server, started together. All run in a fiber. */
#ifndef STAGEFS_NODE_NODE_H
#define STAGEFS_NODE_NODE_H

/* Registers the file system's handlers: after store_open(), before rpc_start(). */
int fs_init(void);
/*
 * Only for a daemon that replaces a dead one in a running job: straight after rpc_start(), with no wait in between.
 * Tells every node of itself and its address, and holds back all requests but control calls until the others have said
 * what they hold here, and its predecessor's leases are over. Waits for that: up to the timeout if a node is silent.
 */
void fs_rejoin(void);
/* After rpc_start(): completes, in the background, what a crash left half done. */
void fs_recover(void);

#endif
