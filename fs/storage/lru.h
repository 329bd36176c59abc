/*
 * In what order this node's data was last used, in a job with a backing directory; in any other, these do nothing.
 * The unit is a stretch of one object, of a size that suits the node's room. Nothing here waits, bar lru_recall().
 */
#ifndef STAGEFS_STORAGE_LRU_H
#define STAGEFS_STORAGE_LRU_H

#include "fs/proto/local.h"

void lru_wrote(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len);
/* The object is gone. */
void lru_forget(uint64_t ino, uint32_t disk);

/* Takes in, as the oldest, what the store held when it was opened. Only the first call does anything. */
void lru_recall(void);

/*
 * Names the oldest unit that has not been offered yet, and about how much it holds. It then counts as refused, and is
 * passed over until lru_offer_again().
 */
bool lru_offer(struct evict_req *unit, uint64_t *bytes);
/* Unless the unit was used since it was offered, it holds nothing now. */
void lru_evicted(const struct evict_req *req);
/* Returns whether any had been refused. */
bool lru_offer_again(void);

#endif
