/*
 * The directory that a rescue fills. Files are made in a private work directory at its top, and renamed from there.
 * Every step below the top is one name relative to a descriptor, and follows no link, so nothing leads outside.
 */
#ifndef STAGEFS_STAGING_RESCUE_TARGET_H
#define STAGEFS_STAGING_RESCUE_TARGET_H

#include "staging/posix/attrs.h"
#include "staging/posix/replace.h"
#include "staging/rescue/tree.h"

struct target {
	char *path, *work_path;
	int top_fd, work_fd;
	const struct catalog *catalog;
	struct dentry *top;
	bool top_is_new;
	bool flushes_each;  /* no one call flushes its whole file system */
	bool trusts_owners; /* the stores are the user's own */
	uid_t uid;	    /* if not: their owner, who could have written anything in them, and gets every file */
	gid_t gid;
	mode_t umask;	  /* the user's */
	uint32_t lost;	  /* what its file system does not take: LOST_ bits */
	struct base base; /* of the latest file */
	const struct dentry *base_dir;
	struct dentry *at; /* the directory that `at_fd` is open on */
	int at_fd;
	bool at_changed;
	int flush_err;
};

/* Makes the directory, and those above it, if need be. Refuses one that is in a store, or holds this job's. */
int target_open(struct target *target, const char *path, const uint8_t *job_id, struct reason *why);
void target_start(struct target *target, const struct catalog *catalog, struct dentry *top);
/* Returns a descriptor of the directory, made if need be, that is good until the next call; or -errno. */
int target_enter(struct target *target, struct dentry *dir);
/* Removes the work directory, which changes the top's time. */
void target_end_work(struct target *target);
/* Flushes. Returns the first error in doing so. */
int target_close(struct target *target);

/* Makes, in the work directory, what is neither a directory nor a regular file. */
int target_make_special(struct target *target, const struct catalog_inode *inode, const char *link_target);
/* Gives the inode's work file the attributes, permissions and times that it is to have as `name` in `dir`. */
int target_set_attrs(struct target *target, const struct catalog_inode *inode, struct dentry *dir, const char *name);
/* Whether the job has chosen a mode or group for the directory, which then goes even to one that was there. */
bool target_takes_choice(const struct target *target, const struct dentry *dir);
/* As target_set_attrs(), for a directory, once it is full. */
int target_finish_dir(struct target *target, struct dentry *dir);

enum {
	COMMIT_MORE_NAMES = 1 << 0, /* it stays in the work directory too */
	COMMIT_ONLY_NEW = 1 << 1,   /* -EEXIST if the name is taken */
};

/* Gives the inode's work file a name. The caller sets the flags and the mark of `how`. */
int target_commit(struct target *target, uint64_t ino, struct dentry *dir, const char *name, uint32_t flags,
		  struct replacement *how);

#endif
