/*
 * Remembers which nodes have lately asked this one for which bytes, and so tells when many want the same. Its memory is
 * fixed, and a wrong answer costs only time. Nothing here waits.
 */
#ifndef STAGEFS_CLIENT_DEMAND_H
#define STAGEFS_CLIENT_DEMAND_H

#include "fs/proto/types.h"

/* Bytes that so many nodes read are spread. */
#define MANY_READERS 3
/* Readers that are further apart, as in the epochs of a training, burden nobody. */
#define DEMAND_LASTS_NS (16 * NS_PER_S)

/* Notes a read of one chunk's part. Returns how many nodes have read some of it, up to MANY_READERS. */
unsigned int demand_note(uint64_t ino, uint64_t offset, uint64_t len, uint32_t reader);

#endif
