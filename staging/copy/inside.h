/* Shared by inside.c (names and the dispatch), inside_data.c (content and attributes) and inside_land.c. */
#ifndef STAGEFS_STAGING_COPY_INSIDE_H
#define STAGEFS_STAGING_COPY_INSIDE_H

#include "fs/client/vfs.h"
#include "staging/common/request.h"

struct inside_task {
	struct request *request;
	struct batch *batch;
	char *buffer;
	uint64_t dir;	    /* the batch's directory at the request's end */
	struct fill *fills; /* by item, during DO_WRITE */
};

typedef int inside_item_fn(struct inside_task *task, struct item *item);

/* Calls `fn` for each item without an error, and gives it the result. */
void inside_each(struct inside_task *task, inside_item_fn *fn, bool in_order);

/* Sets the directory's inode number. */
int inside_find_dir(struct folder *dir);
/* `name` may be ".". */
int inside_look_up(uint64_t dir, const char *name, struct found *found);
/* Stamps what `found` describes; a file that seems to have writers is first looked at again, exactly. */
int inside_stamp(struct found *found, struct stamp *stamp);
int inside_restamp(uint64_t ino, struct stamp *stamp);
/* The bits of SAVED_COPY for the item's outer end. */
uint64_t inside_copy_mark(const struct batch *batch, const struct item *item);
/* Clears the temporary name, which a killed transfer may have left. */
int inside_discard(struct inside_task *task, struct item *item);

/* Gives `old`, the file at the target, the second name that is due to it, if any. */
int inside_keep(struct inside_task *task, struct item *item, const struct stamp *old);
int inside_land(struct inside_task *task, struct item *item);

/* inside_attrs.c */
/* For a copy of `source`, with its owners as far as the user may give them. */
struct new_inode inside_new_inode(const struct stamp *source, uint32_t mode);
int inside_load_xattrs(struct inside_task *task, struct item *item);
/* A temporary file, which has been closed, is also marked as having a copy outside. */
int inside_copy_attrs(struct inside_task *task, struct item *item);

/* inside_data.c */
int inside_read(struct inside_task *task, struct item *item);
void inside_write(struct inside_task *task);
int inside_verify(struct inside_task *task, struct item *item);
int inside_create(struct inside_task *task, struct item *item);
int inside_set_attrs(struct inside_task *task, struct item *item);
int inside_open(struct inside_task *task);
/* All requests on a handle. */
int inside_block_request(struct request *request, char *buffer);

#endif
