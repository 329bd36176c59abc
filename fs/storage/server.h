/*
 * The storage server: what a node does, at anyone's request, to the chunks that it owns. Its handlers for objects wait
 * for the disk, never for a node.
 */
#ifndef STAGEFS_STORAGE_SERVER_H
#define STAGEFS_STORAGE_SERVER_H

void storage_serve(void);

#endif
