/*
 * Keeps each kernel's file sizes current. Mappings, splice, copy_file_range, AIO and appends use the kernel's size, and
 * never ask for it. So while a file is open in another node's kernel, a writer reports each write that extends it, and
 * home tells those kernels before the write returns.
 */
#ifndef STAGEFS_META_COHERENCE_GROWTH_H
#define STAGEFS_META_COHERENCE_GROWTH_H

#include "fs/meta/file.h"

void growth_serve(void);

/* With the mutex held: notes that the node's kernel has the file open, and has the writers report from now on. */
void growth_add_kernel(struct file *file, uint32_t node);
/* Whether the kernel of a node other than this one has the file open. */
bool growth_is_open_elsewhere(const struct file *file, uint32_t node);
/* Whether the node must report, which the caller then tells it. */
bool growth_is_reported_by(struct file *file, uint32_t node);
/* After a truncation: tells every kernel but that of `origin`. Never with the mutex held. */
void growth_truncated(struct file *file, uint32_t origin);

#endif
