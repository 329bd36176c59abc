/*
 * The worker process: the only part of the daemon that touches users' paths. It may hang on a parallel file system
 * without taking the mount with it. It is plain blocking code, with a thread for each channel.
 */
#ifndef STAGEFS_STAGING_WORKER_WORKER_H
#define STAGEFS_STAGING_WORKER_WORKER_H

#include <sys/stat.h>

#include "staging/common/channels.h"
#include "staging/posix/attrs.h"
#include "staging/posix/dir.h"
#include "staging/posix/diskio.h"
#include "staging/posix/fstype.h"
#include "staging/posix/replace.h"
#include "staging/posix/stamp.h"
#include "staging/posix/temp.h"

/* One request, as it is carried out. */
struct task {
	struct request *request;
	struct batch *batch;
	char *buffer;
	int dir_fd;	  /* the batch's directory at the request's end */
	struct base base; /* of the latest copy, which may serve the next */
};

/* Set once, before the threads start. */
struct worker_limits {
	size_t flushes_per_channel, open_files; /* shares of the descriptors that the process may have */
};

extern struct worker_limits worker_limits;

/* dir_ops.c */
int dir_list(struct task *task);
int dir_make_parents(struct task *task);
int dir_make(struct task *task, struct item *item);
bool dir_is_stagefs_mount(int parent_fd, const struct stamp *stamp);
/* Whether the directory `name` in `dir` is a StageFS mount, or a store of this job. */
bool dir_is_ours(const struct task *task, int dir_fd, const char *dir, const char *name, const struct stamp *stamp);
int dir_probe(struct task *task);
/* -E_PLANTED if the path leads through a link that a stranger has put in a directory such as /tmp; else 0. */
int link_check(const char *path);
int dir_resolve(struct task *task);

/* anchor.c */
int anchor_find_mount(struct task *task);
/* As dir_open(), but all is missing while the file system of the request's anchor is not mounted. */
int dir_open_anchored(const struct task *task, const char *path, unsigned int flags);

/* mounts.c */
int mounts_list(struct task *task);
bool mount_is_stagefs(dev_t dev);

/* syncfs.c */
/* Before a change in the task's directory: whether flushing it can be left to the ticket that this gives the batch. */
bool flush_later(struct task *task);
int flush_redeem(struct task *task);

/* nsop_run.c */
int nsops_run(struct task *task);

/* file_ops.c */
int file_stat(struct task *task, struct item *item);
int file_read(struct task *task, struct item *item);
/* Puts a symbolic link's text at `at` in the buffer. `len` counts its NUL. */
int symlink_read(struct task *task, struct named link, uint32_t at, uint32_t *len);
int files_write(struct task *task);
int file_verify(struct task *task, struct item *item);
int file_create(struct task *task, struct item *item);
int file_set_attrs(struct task *task, struct item *item);
/* Opens the item's regular file or directory, and never waits for a FIFO that has taken its place. */
int file_open(struct task *task, const struct item *item, int flags);

/* commit.c */
int name_link(struct task *task, struct item *item);
int names_commit(struct task *task);
/* Frees the target's name, which is a symbolic link's, for a directory. */
int names_clear_link(struct task *task, struct item *item);
int name_discard(struct task *task, struct item *item);
struct name name_aside(const struct task *task, const struct item *item, bool is_foreign);
int names_settle_aside(struct task *task);

/* retract.c */
int names_retract(struct task *task);

/* block_io.c */
int block_open(struct task *task);
/* All requests on a handle. */
int block_request(struct task *task);

#endif
