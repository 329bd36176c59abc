/* Which volume holds each chunk of a file, and which hold an object of it, as its home records it. */
#ifndef STAGEFS_META_LAYOUT_CHUNKMAP_H
#define STAGEFS_META_LAYOUT_CHUNKMAP_H

#include "fs/meta/inode.h"
#include "fs/proto/messages.h"

/* Those that find or get something fail as a read of the database does: with -ENOENT or -EIO. */

/* Finds the first extent that ends after `chunk`. */
int chunkmap_find(const struct inode *inode, uint64_t chunk, struct extent *extent);
/* Finds the last extent that starts before `chunk`. */
int chunkmap_find_before(const struct inode *inode, uint64_t chunk, struct extent *extent);
/* Finds the extent that holds `chunk`. */
int chunkmap_find_at(const struct inode *inode, uint64_t chunk, struct extent *extent);
/* Finds the first run of holes within first to end - 1. */
bool chunkmap_find_holes(const struct inode *inode, uint64_t first, uint64_t end, struct extent *holes);
/* Finds the first run of chunks within `range` that its volume holds. */
int chunkmap_find_own(const struct inode *inode, struct extent range, struct extent *own);
/* How much of the file lies in the backing directory alone, in whole chunks; or -EIO. */
int64_t chunkmap_backing_bytes(const struct inode *inode);

/* Within a change: gives chunks first to end - 1 to `volume`, or with NO_VOLUME makes them holes. */
void chunkmap_set(const struct inode *inode, uint64_t first, uint64_t end, uint32_t volume);

/* Makes holes of the chunks from `first` on, bar those of the volumes in `kept`, in as many changes as that takes. */
int chunkmap_cut(const struct inode *inode, uint64_t first, const uint32_t *kept, size_t nr_kept);

/* Likewise gives those within `range` that its volume holds to the backing directory. */
int chunkmap_give_to_backing(const struct inode *inode, struct extent range);

int owner_get(uint64_t ino, uint32_t volume, struct owner *owner);
/* Also if that cannot be read. */
bool owner_is_stale(uint64_t ino, uint32_t volume);
/* A file's owners, and what each has answered. */
struct owners {
	struct owner *rows;
	struct object_rep *reps;
	size_t count;
};

/* The caller frees the list, also after a failure. */
int owners_list(uint64_t ino, bool with_vacant, struct owners *owners);
/* Lists those that are not vacant, and sends each `req`, side by side. It and the next wait. */
int owners_ask(const struct object_req *req, struct owners *owners);
bool owners_answer(uint64_t ino);
/* Asks the volume. See fs/storage/gaps.h. */
bool owner_has_gaps(uint64_t ino, uint32_t volume);
void owners_free(struct owners *owners);
/* These three work within a change. */
void owner_put(uint64_t ino, const struct owner *owner);
void owner_add(uint64_t ino, uint32_t volume);
void owner_delete(uint64_t ino, uint32_t volume);
/* As owner_put(), in a change of its own. */
int owner_record(uint64_t ino, const struct owner *owner);
/* Cuts the object of a volume that has no claim, and records it as vacant. Waits. */
int owner_empty(const struct inode *inode, uint32_t volume);
/* The same for one whose record still has a length. */
int owner_vacate(const struct inode *inode, uint32_t volume);

#endif
