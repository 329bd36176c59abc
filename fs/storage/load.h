/* Brings chunks from the backing directory into this node's store; fs/meta/layout/load.h has home's side. All may wait.
 */
#ifndef STAGEFS_STORAGE_LOAD_H
#define STAGEFS_STORAGE_LOAD_H

#include <sys/types.h>

#include "fs/proto/local.h"

/* A load's own requests to its object pass every fence: load_void() stops those that must not. */
#define LOAD_GENERATION UINT32_MAX

void loads_serve(void);

/* Before a range of an object is cut or punched: loads that began earlier write no more to it. */
void load_void(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len);

#endif
