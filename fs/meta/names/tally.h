/*
 * How the home of a split directory knows its times, its link count and whether it is empty, though changes pass it by.
 *
 * A shard tells home before its first change since home last asked it, and home then recalls the leases on the times
 * and the listing. So home needs to ask only the shards that have told it, and seldom unless someone wants to know.
 * While none has, the inode is current. While the directory is being removed, home lets no shard begin.
 */
#ifndef STAGEFS_META_NAMES_TALLY_H
#define STAGEFS_META_NAMES_TALLY_H

#include "fs/proto/names.h"

void tally_serve(void);

/* At a shard, for a change that holds its locks. -EAGAIN while the directory may be about to go. Waits. */
int tally_announce(uint64_t dir);
/* At a shard that is gone. */
void tally_forget_announced(uint64_t dir);

/* The rest is for the home. With `own`, the directory has just been split; with NULL, any shard may have changed. */
void tally_create(uint64_t dir, const struct shard *own);
void tally_destroy(uint64_t dir);

/* Whether the inode's record shows every change, as it always does unless it is that of a split directory. */
bool tally_is_current(uint64_t ino);
/* Has it show every change that has returned. -EIO if it shows all but those of a shard that is lost. Waits. */
int tally_update(uint64_t ino);
/* Does so now and then until it is current, since a kernel caches no attributes without the times. */
void tally_update_soon(uint64_t ino);
/* While a shard is lost, makes the attributes say that the directory has changed, and that its links are not counted.
 */
void tally_show_doubt(struct attr *attr);
/*
 * For a change that has locked the directory's removal: 0 if it is empty, which it then stays, or if it is not split.
 * -EAGAIN if a change in it is under way. Waits.
 */
int tally_check_empty(uint64_t ino);

#endif
