/* Gives chunks their owners, and tells clients who those are. All functions are for the holder of the file's mutex. */
#ifndef STAGEFS_META_LAYOUT_CLAIM_H
#define STAGEFS_META_LAYOUT_CLAIM_H

#include "fs/meta/layout/size.h"

#define MAX_AHEAD_CHUNKS 256

void claim_serve(void);

/* Makes `node` a writer that bypasses the daemons: attributes are no longer leased, and the size is the owners' to
 * tell. */
int claim_add_unseen_writer(struct file *file, uint32_t node);
/* Counts a node that has been writing without this daemon's knowledge. */
int claim_restore_writer(struct file *file, uint32_t node);
/* Afterwards chunks req->first to req->end - 1 have owners for good. */
int claim_chunks(struct file *file, uint32_t node, const struct claim_req *req);
/* Ends what `node` claimed ahead: `unused` becomes holes again, and the rest stays its own. */
int claim_end_ahead(struct file *file, uint32_t node, struct give_back unused);

/* Has whoever claimed ahead into chunks first to end - 1 give back what it has not used. */
int claim_clear_the_way(struct file *file, uint64_t first, uint64_t end);
/* Lists up to `most` extents from chunk `first` on, with what was claimed ahead marked. Returns how many. Does not
 * wait. */
int claim_list(struct file *file, const struct inode *inode, uint64_t first, struct extent *extents, size_t most);

#endif
