/*
 * Keeps the page caches of open files coherent. A node says that it caches pages when it opens a quiet file or reports
 * a leased open (fs/client/leased_open.h), and else before it reads its first page. Home tells the writers, and from
 * then on they report each write to home, which has those pages dropped. That lasts until the node closes the file, or
 * answers a drop by giving up all its pages.
 */
#ifndef STAGEFS_META_COHERENCE_PAGES_H
#define STAGEFS_META_COHERENCE_PAGES_H

#include "fs/meta/file.h"

void pages_serve(void);

/* Notes that the node's kernel caches pages, and tells the writers. If there are any, never with the mutex held. */
void pages_watch(struct file *file, uint32_t node);
/* Whether another node may write by passthrough, which drops no page, or through a mapping, which drops them late. */
bool pages_are_written_unseen(uint64_t ino, uint32_t reader);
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
