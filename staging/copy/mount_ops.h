/* Shared by mount_ops.c (names), mount_data.c (content), mount_attrs.c and mount_replace.c. */
#ifndef STAGEFS_STAGING_COPY_MOUNT_OPS_H
#define STAGEFS_STAGING_COPY_MOUNT_OPS_H

#include "fs/client/vfs.h"
#include "staging/common/request.h"

struct mount_task {
	struct request *request;
	struct batch *batch;
	char *buffer;
	uint64_t dir;	    /* the batch's directory at the request's end */
	struct fill *fills; /* by item, during DO_WRITE */
};

typedef int mount_item_fn(struct mount_task *task, struct item *item);

/* Calls `fn` for each item without an error, and gives it the result. */
void mount_each(struct mount_task *task, mount_item_fn *fn, bool in_order);

/* Sets the directory's inode number. */
int mount_find_dir(struct folder *dir);
/* `name` may be ".". */
int mount_look_up(uint64_t dir, const char *name, struct found *found);
/* Stamps what `found` describes; a file that seems to have writers is first looked at again, exactly. */
int mount_stamp(struct found *found, struct stamp *stamp);
int mount_restamp(uint64_t ino, struct stamp *stamp);
/* The bits of SAVED_COPY for an external file, and for the item's external end. */
uint64_t mount_copy_mark_of(uint64_t dir_hash, uint64_t name_hash);
uint64_t mount_copy_mark(const struct batch *batch, const struct item *item);
/* Clears the temporary name, which a killed transfer may have left. */
int mount_discard(struct mount_task *task, struct item *item);

/* Gives `old`, the file at the target, the second name that is due to it, if any. */
int mount_keep(struct mount_task *task, struct item *item, const struct stamp *old);
int mount_commit(struct mount_task *task, struct item *item);

/* mount_attrs.c */
/* For a copy of `source`, with its owners as far as the user may give them. */
struct new_inode mount_new_inode(const struct stamp *source, uint32_t mode);
int mount_load_xattrs(struct mount_task *task, struct item *item);
/* A temporary file, which has been closed, is also marked as having a copy outside. */
int mount_copy_attrs(struct mount_task *task, struct item *item);

/* mount_data.c */
/* Takes a gap at the end off the size. -E_CHANGED if the file has no gap. */
int mount_measure_remains(struct stamp *stamp);
int mount_read(struct mount_task *task, struct item *item);
void mount_write(struct mount_task *task);
int mount_verify(struct mount_task *task, struct item *item);
int mount_create(struct mount_task *task, struct item *item);
int mount_set_attrs(struct mount_task *task, struct item *item);
int mount_open(struct mount_task *task);
/* All requests on a handle. */
int mount_block_request(struct request *request, char *buffer);

#endif
