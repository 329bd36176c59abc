/* The client's side of changing names: each call becomes the steps of one change (fs/client/txn.h). */
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/filetime.h"
#include "fs/client/acl.h"
#include "fs/client/cache.h"
#include "fs/client/kernel.h"
#include "fs/client/leased_open.h"
#include "fs/client/lookup.h"
#include "fs/client/txn.h"
#include "fs/net/rpc.h"
#include "fs/proto/backing.h"
#include "fs/proto/local.h"
#include "fs/proto/reclaim.h"
#include "fs/proto/timing.h"

/* How often a change is planned again because an entry changed after it was looked up. */
#define MAX_PLANS 1000
/* No real tree is this deep: it would be a loop in a damaged store. */
#define MAX_DEPTH 1000000

static void set_entry(struct txn *txn, uint64_t dir, const char *name, struct lookup_rep old, struct lookup_rep new)
{
	struct step *step = txn_add(txn, STEP_ENTRY, dir, name, new.ino);

	step->type = new.type;
	step->old_ino = old.ino;
	step->old_type = old.type;
}

/* Home does not recall from the node whose kernel asked, so that node forgets what the change touches by itself. */
static void forget_touched(const struct txn *txn, bool done)
{
	for (size_t i = 0; i < txn->nr_steps; i++) {
		const struct step *step = &txn->steps[i];

		if (step->kind == STEP_ENTRY)
			cache_drop_listing(step->dir);
		if (step->kind != STEP_ENTRY)
			cache_drop_attr(step->ino);
		else if (dir_is_split(step->dir))
			cache_drop_times(step->dir);
		else if (step_changes_links(step))
			cache_drop_attr(step->dir);
		else if (done)
			cache_touch_dir(step->dir, txn->time_ns);
		if (done && txn->from_kernel && kernel_hooks && (step->kind == STEP_ENTRY || step->kind == STEP_MOVE))
			kernel_hooks->outdate_attr(step->kind == STEP_ENTRY ? step->dir : step->ino);
	}
}

/* Returns until when the kernel may keep any of the names, since a rename carries that from one to the other. */
static int64_t begin_kernels_change(struct txn *txn)
{
	const int64_t brief_ns = monotonic_ns() + KERNEL_LETS_GO_NS;
	int64_t until_ns = brief_ns;

	for (const struct step *step = txn->steps; step < txn->steps + txn->nr_steps; step++)
		if (step->kind == STEP_ENTRY && step->old_ino)
			until_ns = MAX(until_ns, cache_kernel_keeps_until_ns(step->dir, step->name));
	for (const struct step *step = txn->steps; step < txn->steps + txn->nr_steps; step++) {
		if (step->kind != STEP_ENTRY)
			continue;
		cache_begin_change(step->dir);
		cache_drop_name(step->dir, step->name, until_ns);
		cache_drop_listing(step->dir);
	}
	txn->kernel_carries = until_ns > brief_ns;
	return until_ns;
}

static int run_once(struct txn *txn)
{
	const struct step *first = &txn->steps[0];
	int64_t kernel_until_ns = txn->from_kernel ? begin_kernels_change(txn) : 0;
	struct cache_stamp stamp = cache_stamp();
	const int err = txn_run(txn);
	const struct lookup_rep set = { first->ino, first->type, .leased = true };

	stamp.until_ns = txn->name_until_ns;
	stamp.is_brief = true;
	kernel_until_ns = MAX(kernel_until_ns, monotonic_ns() + KERNEL_LETS_GO_NS);
	forget_touched(txn, !err);
	if (!err && first->ino && txn->name_until_ns)
		cache_put_name(first->dir, first->name, &set, stamp);
	for (size_t i = 0; i < txn->nr_steps; i++) {
		const struct step *step = &txn->steps[i];
		int64_t removed_until_ns = 0;

		if (step->kind != STEP_ENTRY)
			continue;
		/* Unless it holds the directory's lock, the kernel may have been lent what came after a removal. */
		if (txn->from_kernel)
			cache_end_change(step->dir);
		else
			removed_until_ns = cache_kernel_keeps_until_ns(step->dir, step->name);
		/* A lookup that ran beside the change may have cached what was there before. */
		if ((step->old_ino || txn->from_kernel) &&
		    (err || i || !step->ino || !vfs_name_until_ns(step->dir, step->name, step->ino)))
			cache_drop_name(step->dir, step->name, err || step->ino ? kernel_until_ns : removed_until_ns);
	}
	return err;
}

static void each_inode(const struct txn *txn, void (*fn)(uint64_t ino))
{
	for (size_t i = 0; i < txn->nr_steps; i++)
		if (txn->steps[i].kind != STEP_ENTRY)
			fn(txn->steps[i].ino);
}

int vfs_change_names(struct txn *txn)
{
	int err;

	each_inode(txn, leased_open_bar);
	err = run_once(txn);
	each_inode(txn, leased_open_unbar);
	return err;
}

static int run(struct txn *txn)
{
	int seen[MAX_STEPS] = { 0 };
	bool again;
	int err;

	do {
		err = vfs_change_names(txn);
		again = false;
		for (size_t i = 0; i < txn->nr_steps; i++)
			again |= reclaim_retry(step_node(&txn->steps[i]), err, &seen[i]);
	} while (again);
	return err;
}

static int check_new(const char *name, const struct new_inode *what)
{
	if (S_ISLNK(what->mode) && (!what->target || !*what->target))
		return -ENOENT;
	if (S_ISLNK(what->mode) && strlen(what->target) >= PATH_MAX)
		return -ENAMETOOLONG;
	return check_name(name);
}

static int shape(struct inode *inode, const struct attr *dir, const char *name, const struct new_inode *what)
{
	struct attr *attr = &inode->attr;
	struct number_rep ino;
	const int err = rpc_ask(job.self, OP_NEW_INO, NULL, &ino);

	if (err)
		return err;
	*inode = (struct inode){ .attr.ino = ino.value, .flags = INODE_HAS_NAME };
	attr->parent = dir->ino;
	attr->mode = what->mode & ~what->umask;
	attr->marks = what->is_copy ? 0 : MARK_MADE | (what->mode & what->umask & MARK_UMASK);
	attr->nlink = 1;
	attr->uid = what->uid;
	attr->gid = dir->mode & S_ISGID ? dir->gid : what->gid;
	attr->rdev = what->rdev;
	attr->layout = dir->layout;
	attr->version = 1;
	attr->atime_ns = attr->mtime_ns = attr->ctime_ns = inode->mtime_set_ns = realtime_ns();
	if (S_ISDIR(what->mode)) {
		attr->mode |= dir->mode & S_ISGID;
		attr->nlink = 2;
		attr->size = DIR_BYTES;
	} else if (S_ISLNK(what->mode)) {
		attr->size = strlen(what->target);
	} else if (S_ISREG(what->mode) && !has_backing() &&
		   (dir->layout == LAYOUT_LOCAL || job.nr_nodes * job.nr_disks == 1)) {
		uint32_t disk = job.nr_disks > 1 ? space_next_disk(CHUNK_BYTES) : 0;

		inode->flags |= INODE_AT_HOME;
		inode->disk = disk == NO_VOLUME ? 0 : (uint16_t)disk;
	}
	inode->name_len = (uint32_t)strlen(name);
	memcpy(inode->name, name, inode->name_len);
	return 0;
}

/* `found` has the directory at first. */
static int make(enum origin origin, uint64_t dir, const char *name, const struct new_inode *what, struct found *found)
{
	struct newborn newborn;
	struct txn txn = { .newborn = &newborn, .from_kernel = origin == FROM_KERNEL };
	uint64_t ino;
	int err = shape(&newborn.inode, &found->attr, name, what);

	if (err)
		return err;
	ino = newborn.inode.attr.ino;
	snprintf(newborn.target, sizeof(newborn.target), "%s", S_ISLNK(what->mode) ? what->target : "");
	set_entry(&txn, dir, name, (struct lookup_rep){ 0 },
		  (struct lookup_rep){ .ino = ino, .type = what->mode & S_IFMT });
	txn_add(&txn, STEP_NEW, dir, name, ino);
	err = run(&txn);
	if (err)
		return err;
	filetime_catch_up(newborn.inode.attr.ctime_ns);
	/* No lease on the attributes: the first write would only have to recall it. */
	*found = (struct found){ .attr = newborn.inode.attr, .name_until_ns = vfs_name_until_ns(dir, name, ino) };
	return 0;
}

int vfs_make(enum origin origin, uint64_t dir, const char *name, const struct new_inode *what, struct found *found)
{
	struct new_inode shaped = *what;
	struct heritage heritage;
	int err = check_new(name, what);

	if (!err)
		err = vfs_get_rights(dir, found);
	if (err)
		return err == -ESTALE ? -ENOENT : err;
	err = heritage_begin(&heritage, &found->attr, &shaped);
	return heritage_end(&heritage, err ? err : make(origin, dir, name, &shaped, found), found);
}

int vfs_make_unnamed(uint64_t dir, const struct new_inode *what, struct found *found)
{
	struct new_inode shaped = *what;
	struct heritage heritage;
	struct inode inode = { 0 };
	int err = vfs_get_rights(dir, found);

	if (err || !found->attr.nlink)
		return err && err != -ESTALE ? err : -ENOENT;
	err = heritage_begin(&heritage, &found->attr, &shaped);
	err = err ? err : shape(&inode, &found->attr, "", &shaped);
	if (err)
		return heritage_end(&heritage, err, found);
	inode.attr.nlink = 0;
	err = reclaim_call(job.self, OP_MAKE_UNNAMED, &(struct rpc){ .in = &inode, .in_len = sizeof(inode) });
	*found = (struct found){ .attr = inode.attr };
	return heritage_end(&heritage, err, found);
}

int vfs_link(enum origin origin, uint64_t ino, uint64_t dir, const char *name, struct found *found)
{
	struct txn txn = { .from_kernel = origin == FROM_KERNEL };
	int err = check_name(name);

	if (!err)
		err = vfs_getattr(ino, found);
	if (!err) {
		set_entry(&txn, dir, name, (struct lookup_rep){ 0 },
			  (struct lookup_rep){ .ino = ino, .type = found->attr.mode & S_IFMT });
		txn_add(&txn, STEP_LINK, dir, name, ino);
		err = run(&txn);
	}
	if (!err)
		err = vfs_getattr(ino, found);
	if (!err)
		found->name_until_ns = vfs_name_until_ns(dir, name, ino);
	return err == -ESTALE ? -ENOENT : err;
}

/* The change then checks that the entry is still `ino`. -ESTALE if that has gone already. */
static int check_sticky(uid_t caller, uint64_t dir, uint64_t ino)
{
	const struct ino_req req = { ino };
	struct attr_rep rep;
	struct found found;
	int err;

	if (!caller || !ino)
		return 0;
	err = vfs_get_rights(dir, &found);
	if (err || !(found.attr.mode & S_ISVTX) || found.attr.uid == caller)
		return err == -ESTALE ? -ENOENT : err;
	err = home_ask(ino, OP_GETATTR_RECORDED, &req, &rep);
	return err || rep.attr.uid == caller ? err : -EPERM;
}

/* With `only`, removes the name only if it is that inode at that version. */
static int remove_name(uid_t caller, enum origin origin, uint64_t dir, const char *name, bool directory,
		       const struct attr *only)
{
	int err = check_name(name);

	for (int plans = 0; (!plans && !err) || (err == -ESTALE && plans < MAX_PLANS); plans++) {
		struct txn txn = { .from_kernel = origin == FROM_KERNEL };
		struct lookup_rep old;

		/* The change checks the entry, so for a plain file the one that the kernel just looked up will do. */
		if (plans || directory || only || caller || !cache_guess_name(dir, name, &old) || S_ISDIR(old.type))
			err = find_entry(dir, name, &old);
		if (err)
			break;
		if (only && old.ino != only->ino)
			return -EBUSY;
		if (S_ISDIR(old.type) != directory)
			return directory ? -ENOTDIR : -EISDIR;
		err = check_sticky(caller, dir, old.ino);
		if (err)
			continue;
		set_entry(&txn, dir, name, old, (struct lookup_rep){ 0 });
		txn_add(&txn, STEP_UNLINK, dir, name, old.ino)->only_version = only ? only->version : 0;
		err = run(&txn);
	}
	return err;
}

int vfs_unlink(enum origin origin, uint64_t dir, const char *name)
{
	return remove_name(0, origin, dir, name, false, NULL);
}

int vfs_rmdir(enum origin origin, uint64_t dir, const char *name)
{
	return remove_name(0, origin, dir, name, true, NULL);
}

int vfs_remove_for(uid_t caller, enum origin origin, uint64_t dir, const char *name, bool directory)
{
	return remove_name(caller, origin, dir, name, directory, NULL);
}

int vfs_unlink_unchanged(uint64_t dir, const char *name, uint64_t ino, uint64_t version)
{
	return version ? remove_name(0, FROM_DAEMON, dir, name, false, &(struct attr){ .ino = ino, .version = version })
		       : -EBUSY;
}

/* -EINVAL if `dir` is `moved` or lies below it. */
static int check_not_below(uint64_t dir, uint64_t moved)
{
	for (int depth = 0; depth < MAX_DEPTH; depth++) {
		const struct ino_req req = { dir };
		struct number_rep parent;
		int err;

		if (dir == moved || dir == ROOT_INO)
			return dir == moved ? -EINVAL : 0;
		err = home_ask(dir, OP_PARENT, &req, &parent);
		if (err)
			return err == -ESTALE ? -ENOENT : err;
		dir = parent.value;
	}
	return -ELOOP;
}

static int check_no_loop(const struct txn *txn)
{
	int err = 0;

	for (size_t i = 0; i < txn->nr_steps && !err; i++)
		if (txn->steps[i].kind == STEP_ENTRY && S_ISDIR(txn->steps[i].type))
			err = check_not_below(txn->steps[i].dir, txn->steps[i].ino);
	return err;
}

struct renaming {
	uint64_t dir, new_dir;
	const char *name, *new_name;
	unsigned int flags;
	uid_t caller;
};

static int check_target(unsigned int flags, struct lookup_rep source, struct lookup_rep target)
{
	if (flags & RENAME_EXCHANGE)
		return target.ino ? 0 : -ENOENT;
	if (target.ino && flags & RENAME_NOREPLACE)
		return -EEXIST;
	if (target.ino && S_ISDIR(source.type) != S_ISDIR(target.type))
		return S_ISDIR(source.type) ? -ENOTDIR : -EISDIR;
	return 0;
}

static int rename_once(enum origin origin, const struct renaming *names)
{
	struct txn txn = { .from_kernel = origin == FROM_KERNEL };
	bool exchange = names->flags & RENAME_EXCHANGE;
	struct lookup_rep source, target = { 0 };
	int err = find_entry(names->dir, names->name, &source);

	if (err)
		return err;
	err = find_entry(names->new_dir, names->new_name, &target);
	if (!err || err == -ENOENT)
		err = check_target(names->flags, source, target);
	/* Either both are links to one file, or another node moved it from one to the other between our lookups. */
	if (!err && source.ino == target.ino) {
		err = find_entry(names->dir, names->name, &source);
		return err || source.ino == target.ino ? err : -ESTALE;
	}
	if (!err)
		err = check_sticky(names->caller, names->dir, source.ino);
	if (!err)
		err = check_sticky(names->caller, names->new_dir, target.ino);
	if (err)
		return err;
	set_entry(&txn, names->new_dir, names->new_name, target, source);
	set_entry(&txn, names->dir, names->name, source, exchange ? target : (struct lookup_rep){ 0 });
	txn_add(&txn, STEP_MOVE, names->new_dir, names->new_name, source.ino);
	if (target.ino)
		txn_add(&txn, exchange ? STEP_MOVE : STEP_UNLINK, exchange ? names->dir : names->new_dir,
			exchange ? names->name : names->new_name, target.ino);
	if (names->dir != names->new_dir && (S_ISDIR(source.type) || S_ISDIR(target.type)))
		txn.check_move = check_no_loop;
	err = run(&txn);
	return err == -EEXIST ? -ESTALE : err;
}

int vfs_rename(enum origin origin, uint64_t dir, const char *name, uint64_t new_dir, const char *new_name,
	       unsigned int flags)
{
	return vfs_rename_for(0, origin, dir, name, new_dir, new_name, flags);
}

int vfs_rename_for(uid_t caller, enum origin origin, uint64_t dir, const char *name, uint64_t new_dir,
		   const char *new_name, unsigned int flags)
{
	const struct renaming names = { dir, new_dir, name, new_name, flags, caller };
	int err = check_name(name);

	if (!err)
		err = check_name(new_name);
	if (err || (flags && flags != RENAME_NOREPLACE && flags != RENAME_EXCHANGE))
		return err ? err : -EINVAL;
	err = -ESTALE;
	for (int plans = 0; err == -ESTALE && plans < MAX_PLANS; plans++)
		err = rename_once(origin, &names);
	return err;
}
