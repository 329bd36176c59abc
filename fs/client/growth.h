/*
 * The client's side of keeping each kernel's file sizes current: see fs/meta/coherence/growth.h, and fs/proto/grant.h
 * for inflation.
 */
#ifndef STAGEFS_CLIENT_GROWTH_H
#define STAGEFS_CLIENT_GROWTH_H

#include "fs/client/open_file.h"

/* What a write did. */
struct extension {
	uint64_t end;
	uint32_t generation; /* growth_generation() from before it */
	bool seen_by_kernel; /* which takes `end` from our reply */
};

void growth_serve_client(void);

/* After every write. Returns once each kernel that has the file open knows that it reaches that far. */
int growth_wrote(struct open_file *file, struct extension write);
/* The same for passthrough writes, at a close or fsync(). */
int growth_report_unseen(struct open_file *file);
/* A write that ends at or before this extends no kernel's size. */
uint64_t growth_known_everywhere(struct open_file *file);

/* The file is open in another node's kernel. Does not wait, nor do those below. */
void growth_share(struct open_file *file);
bool growth_is_shared(const struct open_file *file);
uint32_t growth_generation(struct open_file *file);
/* At an open, after which the kernel has that size too. */
void growth_learn(struct open_file *file, uint32_t generation, uint64_t least);
/* For each of the kernel's handles. */
void growth_opened(struct open_file *file, bool empties);
void growth_closed(struct open_file *file);
/* Home may have been unable to tell us of changes. */
void growth_distrust(struct open_file *file);
bool growth_may_inflate(const struct open_file *file);
/* Whether the offset comes from an inflated size, and so means the end of the file. */
bool growth_is_inflated_end(const struct handle *handle, uint64_t offset);

#endif
