#include "staging/rescue/tree.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "staging/common/path.h"

/* Keyed by the lost directory and the name's hash. */
struct nameless_inode {
	struct row_key key;
	struct catalog_inode *inode;
};

struct pending_dentry {
	struct row_key key;
	struct dentry *dir;
};

char *dentry_path(const struct dentry *dentry)
{
	size_t len = 0;
	char *path;

	if (!dentry->parent)
		return xstrdup(".");
	for (const struct dentry *at = dentry; at->parent; at = at->parent)
		len += strlen(at->name) + 1;
	path = xmalloc(len);
	for (const struct dentry *at = dentry; at->parent; at = at->parent) {
		path[--len] = at == dentry ? '\0' : '/';
		len -= strlen(at->name);
		memcpy(path + len, at->name, strlen(at->name));
	}
	return path;
}

/* Takes over `name`. */
static struct dentry *add_dentry(struct dentry_tree *tree, struct dentry *parent, struct catalog_inode *inode,
				 char *name)
{
	struct dentry *dentry = xmalloc(sizeof(*dentry));

	*dentry = (struct dentry){ .parent = parent,
				   .inode = inode,
				   .name = name,
				   .depth = parent ? parent->depth + 1 : 0,
				   .is_found = parent && parent->is_found };
	if (tree->count == tree->room) {
		tree->room += tree->room / 2 + 16;
		tree->all = xrealloc(tree->all, tree->room * sizeof(struct dentry *));
	}
	tree->all[tree->count++] = dentry;
	if (inode)
		inode->nr_dentries++;
	return dentry;
}

/* NULL if the entry is not to be followed. A damaged one counts only if the inode does not contradict it. */
static struct catalog_inode *named_by(const struct catalog *catalog, const struct catalog_entry *entry)
{
	struct catalog_inode *inode = entry->name ? catalog_inode(catalog, entry->ino) : NULL;

	if (!inode || !entry->doubtful || !inode->name)
		return inode;
	return inode->parent == entry->key.first && !strcmp(inode->name, entry->name) ? inode : NULL;
}

/* A directory gets one dentry, however many entries name it, so this ends on any records. */
static void add_below(struct catalog *catalog, struct dentry_tree *tree, struct dentry *top)
{
	struct rows stack = ROWS_OF(struct pending_dentry);

	((struct pending_dentry *)rows_add(&stack, 0, 0))->dir = top;
	while (stack.count) {
		struct dentry *dir = ((struct pending_dentry *)rows_at(&stack, --stack.count))->dir;

		rows_for_each_of(entry, &catalog->entries, dir->inode->key.first, struct catalog_entry) {
			struct catalog_inode *inode = named_by(catalog, entry);
			struct dentry *dentry;

			if (!inode || (S_ISDIR(inode->mode) && inode->nr_dentries))
				continue;
			dentry = add_dentry(tree, dir, inode, entry->name);
			entry->name = NULL;
			if (S_ISDIR(inode->mode))
				((struct pending_dentry *)rows_add(&stack, 0, 0))->dir = dentry;
		}
	}
	rows_free(&stack);
}

static bool is_removed(const struct catalog *catalog, const struct catalog_inode *inode)
{
	return !inode->nlink && !inode->is_named && rows_find(&catalog->orphans, inode->key.first, 0);
}

/* Of those that share a latest name. A directory has no other, so it must still have had that one. */
static void put_latest_first(struct rows *strays)
{
	for (size_t i = 0; i < strays->count; i++) {
		struct nameless_inode *stray = rows_at(strays, i),
				      *first = rows_find(strays, stray->key.first, stray->key.second);
		struct catalog_inode *inode = stray->inode;

		if (S_ISDIR(first->inode->mode) || (!S_ISDIR(inode->mode) && inode->mtime_ns <= first->inode->mtime_ns))
			continue;
		stray->inode = first->inode;
		first->inode = inode;
	}
}

static struct rows list_strays(const struct catalog *catalog, bool named_too)
{
	struct rows strays = ROWS_OF(struct nameless_inode);

	for (size_t i = 0; i < catalog->inodes.count; i++) {
		struct catalog_inode *inode = rows_at(&catalog->inodes, i);
		uint64_t hash;

		if (inode->nr_dentries || (inode->is_named && !named_too) || is_removed(catalog, inode))
			continue;
		hash = inode->name ? record_name_hash(catalog->superblock.job_id, inode->name) : 0;
		((struct nameless_inode *)rows_add(&strays, inode->name ? inode->parent : 0, hash))->inode = inode;
	}
	rows_sort(&strays);
	put_latest_first(&strays);
	return strays;
}

/* Inodes may share a latest name, if one of them has other links. */
static char *name_stray(const struct catalog *catalog, const struct rows *strays, const struct nameless_inode *stray)
{
	const struct catalog_inode *inode = stray->inode;
	char *name = xstrdup(inode->name);

	if (stray == rows_find(strays, stray->key.first, stray->key.second))
		return name;
	for (int tries = 0; tries < NAME_BYTES / 2; tries++) {
		char *ending = xasprintf("%0*d", tries + 1, 0);

		ending[0] = tries ? '-' : '\0';
		free(name);
		name = name_with_number(inode->name, inode->key.first, ending);
		free(ending);
		if (!rows_find(strays, stray->key.first, record_name_hash(catalog->superblock.job_id, name)))
			break;
	}
	return name;
}

static void add_strays(struct catalog *catalog, struct dentry_tree *tree, bool in_loops)
{
	struct rows strays = list_strays(catalog, in_loops);
	struct dentry *found = tree->incomplete->parent, *folder = NULL, *dentry;
	uint64_t folder_ino = 0;

	for (size_t i = 0; i < strays.count; i++) {
		const struct nameless_inode *stray = rows_at(&strays, i);
		struct catalog_inode *inode = stray->inode;

		if (inode->nr_dentries)
			continue;
		if (inode->name && (!folder || folder_ino != inode->parent)) {
			folder_ino = inode->parent;
			folder = add_dentry(tree, found, NULL,
					    xasprintf("%" PRIx64 "%s", folder_ino, in_loops ? ".loop" : ""));
		}
		if (inode->name)
			dentry = add_dentry(tree, folder, inode, name_stray(catalog, &strays, stray));
		else
			dentry = add_dentry(tree, found, inode, name_with_number("inode", inode->key.first, ""));
		if (S_ISDIR(inode->mode))
			add_below(catalog, tree, dentry);
	}
	rows_free(&strays);
}

/* The job may have a lost+found of its own. */
static char *name_found_folder(const struct catalog *catalog)
{
	char *name = xstrdup(LOST_AND_FOUND);

	for (size_t n = 1; rows_find(&catalog->entries, ROOT_INO, record_name_hash(catalog->superblock.job_id, name));
	     n++) {
		free(name);
		name = xasprintf(LOST_AND_FOUND ".%zu", n);
	}
	return name;
}

void tree_plan(struct catalog *catalog, struct dentry_tree *tree)
{
	struct catalog_inode *root = catalog_inode(catalog, ROOT_INO);
	struct dentry *found;

	for (size_t i = 0; i < catalog->entries.count; i++) {
		const struct catalog_entry *entry = rows_at(&catalog->entries, i);
		struct catalog_inode *inode = named_by(catalog, entry);

		if (inode)
			inode->is_named = true;
	}
	*tree = (struct dentry_tree){ 0 };
	tree->top = add_dentry(tree, NULL, root && S_ISDIR(root->mode) ? root : NULL, NULL);
	if (tree->top->inode)
		add_below(catalog, tree, tree->top);
	found = add_dentry(tree, tree->top, NULL, name_found_folder(catalog));
	found->is_found = true;
	tree->incomplete = add_dentry(tree, found, NULL, xstrdup(INCOMPLETE_FOLDER));
	add_strays(catalog, tree, false);
	add_strays(catalog, tree, true);
}

void tree_free(struct dentry_tree *tree)
{
	for (size_t i = 0; i < tree->count; i++) {
		free(tree->all[i]->name);
		free(tree->all[i]);
	}
	free(tree->all);
}
