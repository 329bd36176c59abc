/*
 * Files' content, on its way to and from the backing directory. The flusher, on node 0, decides what is written and
 * when, and gives it its name; the nodes that hold the data move it.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CONTENT_H
#define STAGEFS_STAGING_WRITEBACK_CONTENT_H

#include "fs/meta/backing.h"
#include "fs/proto/backing.h"
#include "staging/common/batch.h"
#include "staging/writeback/temp_file.h"

/* On every node. Fills in the hooks `read`, `seek` and `recheck`. */
void content_init(struct backing_hooks *hooks);

/*
 * At the flusher: makes the temporary files, or brings them up to date, side by side. A file that is open for writing,
 * or that changes meanwhile, gets as far as it can without an error, and is not whole; the next call writes only what
 * differs. One call at a time for each file. Waits.
 */
void content_write(struct temp_file *temps, size_t count);

/* When a temporary file that is not whole has been removed. Does not wait. */
void content_forget(uint64_t ino);

/* Where a revision of a file lies. */
struct revision_location {
	char *dir; /* absolute; the caller frees it */
	struct name name;
	struct stamp stamp; /* what it must still look like, unless it is a temporary file */
	bool is_temp;
	bool may_grow; /* it is changing, but not in the chunks that are read from it */
};

/*
 * The flusher's, at node 0. For a revision that has been committed, or was found, gives the latest that has; else the
 * temporary file. It first waits for the renames and other changes that bear on the file. It is called during
 * content_write() too, so it must not wait for that.
 */
int flusher_locate(uint64_t ino, uint32_t number, struct revision_location *source);

/*
 * The flusher's, at node 0, when a reader has found the file other than flusher_locate() said. Returns 0 if that was
 * our own doing, or backing_renew() has taken in the new content; else tells the user, and returns
 * -E_CHANGED_EXTERNALLY. It must not wait for content_write() either.
 */
int flusher_recheck(uint64_t ino);

/*
 * The same, although nobody has failed to read. -EBUSY if the inode cannot take in the new content just now, and
 * -E_CHANGED_EXTERNALLY if it has the last copy of the job's own. It tells nobody.
 */
int flusher_renew(uint64_t ino);

/* Whether the backing directory itself is there: its file system may be away for a while. Waits. */
bool flusher_root_is_there(void);

#endif
