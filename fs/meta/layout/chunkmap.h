/* Which volume holds each chunk of a file, and which hold an object of it, as its home records it. Nothing waits. */
#ifndef STAGEFS_META_LAYOUT_CHUNKMAP_H
#define STAGEFS_META_LAYOUT_CHUNKMAP_H

#include "fs/meta/inode.h"

/* Finds the first extent that ends after `chunk`. */
bool chunkmap_find(const struct inode *inode, uint64_t chunk, struct extent *extent);
/* Finds the last extent that starts before `chunk`. */
bool chunkmap_find_before(const struct inode *inode, uint64_t chunk, struct extent *extent);
/* Within a change: gives chunks first to end - 1 to `volume`, or with NO_VOLUME makes them holes. */
void chunkmap_set(const struct inode *inode, uint64_t first, uint64_t end, uint32_t volume);
/* A volume that has, or once had, a claim. Stored. */
struct owner {
	uint64_t length, used_bytes; /* of its object, when the file was last settled */
	uint32_t vacant;	     /* it has no claim and no data, only a record of the generation */
	uint32_t volume;
};

/* Makes holes of the chunks from `first` on, bar those of the volumes in `kept`, in as many changes as that takes. */
int chunkmap_cut(const struct inode *inode, uint64_t first, const uint32_t *kept, size_t nr_kept);

bool owner_get(uint64_t ino, uint32_t volume, struct owner *owner);
/* Returns the file's owners, in an array that the caller frees. */
struct owner *owner_list(uint64_t ino, bool with_vacant, size_t *count);
/* These three work within a change. */
void owner_put(uint64_t ino, const struct owner *owner);
void owner_add(uint64_t ino, uint32_t volume);
void owner_delete(uint64_t ino, uint32_t volume);

#endif
