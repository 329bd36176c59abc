/* Where each inode goes in the target: under its names, or under lost+found if none of them can be reached. */
#ifndef STAGEFS_STAGING_RESCUE_TREE_H
#define STAGEFS_STAGING_RESCUE_TREE_H

#include "staging/rescue/catalog.h"

struct dentry {
	struct dentry *parent;	     /* NULL for the top */
	struct catalog_inode *inode; /* NULL for a directory of our own */
	char *name;
	uint32_t depth;
	bool is_found; /* it lies in lost+found */
	/* Of a directory, once it has been made or tried. */
	bool is_tried, is_new;
	bool is_like_top;   /* a new file gets there what it would get in the top */
	bool has_own_acls;  /* it, or one above it, was staged in with an ACL */
	uint32_t lent_mode; /* rights that its owner has for now */
	int err;
	uint64_t target_ino;
};

struct dentry_tree {
	/* Each directory comes before what it holds, and all of that before what any later one holds. */
	struct dentry **all;
	size_t count, room;
	struct dentry *top;
	struct dentry *incomplete; /* in lost+found, for the surviving bytes of files that are not whole */
};

void tree_plan(struct catalog *catalog, struct dentry_tree *tree);
void tree_free(struct dentry_tree *tree);

/* From the top; "." for that itself. The caller frees it. */
char *dentry_path(const struct dentry *dentry);

#endif
