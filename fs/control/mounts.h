/* The mount table. It is the only safe way to learn of a FUSE mount: stat(2) fails on a dead one, or hangs. */
#ifndef STAGEFS_CONTROL_MOUNTS_H
#define STAGEFS_CONTROL_MOUNTS_H

#include "fs/control/names.h"

struct mount_entry {
	char *path;
	char *root; /* the directory of its file system that it shows: "/", unless it is a bind mount */
	char *type;
	char *upper_dir; /* of an overlay; else NULL */
	bool is_stagefs;
	struct daemon_id daemon; /* if it is */
};

struct mount_table {
	struct mount_entry *entries; /* a mount comes after those that it covers */
	size_t count;
};

/* Empty if /proc is missing. */
struct mount_table mounts_read(void);
void mounts_free(struct mount_table *table);
/* The mount that `path`, which has its links followed, lies in; or NULL. */
const struct mount_entry *mounts_find(const struct mount_table *table, const char *path);

/* As readlink(2), but sees no link in a StageFS mount, which might hang. For mount points, which may not lie in one. */
ssize_t read_link_outside(const char *path, char *target);

/* Whether this StageFS mount of the user's has lost its daemon. Blocks for a few seconds at most. */
bool mount_is_dead(const struct mount_entry *entry);
/* If fusermount3 has refused the file system at `path` by its magic number, names it and the remedy instead. */
void mount_explain_refusal(const char *path, struct reason *said);
/* Detaches the user's mount at `path`, busy or not. Blocks. */
int mount_detach(const char *path, struct reason *why);
/* Detaches every dead mount of a job that is in sight. Returns how many, or -errno. */
int mounts_clear_dead(const struct tag *tag, struct reason *why);

#endif
