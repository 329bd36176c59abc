/*
 * Keeps the page caches coherent. Only mappings, splice and AIO fill them, so this is the uncommon case: a node says
 * so before it reads its first page, home tells the writers, and from then on they report each write to home, which
 * has those pages dropped. That lasts until the node closes the file.
 */
#ifndef STAGEFS_META_COHERENCE_PAGES_H
#define STAGEFS_META_COHERENCE_PAGES_H

#include "fs/meta/file.h"

void pages_serve(void);

/* Notes that the node's kernel caches pages, and tells the writers. Never with the mutex held. */
void pages_watch(struct file *file, uint32_t node);
/* Has every kernel but that of `spared` drop the range (to the end, if `len` is 0). Never with the mutex held. */
void pages_drop(struct file *file, uint64_t offset, uint64_t len, uint32_t spared);
/* The same for the whole file, if `node` may have written to it by passthrough. */
void pages_drop_unseen(struct file *file, uint32_t node);
/*
 * Before `node` is told that it has a lock: brings it all that other nodes have stored through mappings or written by
 * passthrough. Returns the nodes that store outside their locks and never let go of them, in an array that the caller
 * frees.
 */
uint32_t *pages_before_lock(uint64_t ino, uint32_t node, size_t *count);
/* Tells the nodes that may write that their next write has a set-ID bit to clear. Never with the mutex held. */
void pages_tell_setid(const struct file *file);

#endif
