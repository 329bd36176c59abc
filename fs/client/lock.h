/* This node's side of fcntl and flock locks: vfs_lock(), and what its processes wait for. */
#ifndef STAGEFS_CLIENT_LOCK_H
#define STAGEFS_CLIENT_LOCK_H

void lock_serve_client(void);

#endif
