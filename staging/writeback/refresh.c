/*
 * Looks at one name in the backing directory, and has the mount follow. It follows only where it has nothing of its
 * own: no note on the name or the inode, before the look and after it. So what write-back is doing is never taken for
 * someone else's work, and what the job has changed is never dropped.
 */
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/client/vfs.h"
#include "fs/proto/acl.h"
#include "fs/proto/names.h"
#include "staging/posix/acl.h"
#include "staging/writeback/import_internal.h"
#include "staging/writeback/pass.h"
#include "staging/writeback/watch.h"

#define MOST_NAMES 8
#define MOST_DEPTH 32
/* An editor empties a file, or takes its name away, just before it writes the new one. */
#define SAVING_NS (100 * NS_PER_MS)
/* A change within the tick of a directory's change time would not show in it. */
#define SETTLED_NS (2 * NS_PER_S)

/* What the flusher knows of a name. */
struct known {
	struct backing_dentry there;
	struct revision revision;
	uint64_t move_clock;
};

static struct known know(uint64_t dir, const char *name)
{
	struct known known;

	memset(&known, 0, sizeof(known));
	if (index_lookup(dir, name, &known.there))
		revision_get(known.there.ino, known.there.revision, &known.revision);
	known.move_clock = oplog_move_clock();
	return known;
}

/* -EBUSY unless the mount has the name exactly as the backing index does, and both are as they were. */
static int check_at_rest(uint64_t dir, const char *name, const struct known *before)
{
	const uint64_t ino = before->there.ino, misreads = db_misreads();
	int noted = changelog_is_noted(dir, name);
	struct known now;

	if (!noted && ino && !S_ISDIR(before->there.type))
		noted = changelog_is_noted(ino, NULL);
	now = know(dir, name);
	if (noted || oplog_affects(ino) || now.there.ino != ino || now.move_clock != before->move_clock ||
	    memcmp(&now.revision, &before->revision, sizeof(now.revision)) != 0)
		return noted < 0 ? noted : -EBUSY;
	return unless_misread(misreads, 0);
}

static bool is_as_known(const struct known *known, const struct stamp *found)
{
	const struct stamp expected = revision_expects(&known->revision);

	return known->there.ino ? stamp_unchanged(&expected, found) : !found->mode;
}

static struct acl acl_of(const struct stat_query *query)
{
	const struct item item = { .data_len = query->data_len, .xattrs_len = query->xattrs_len };
	struct xattr xattr;

	if (!query->xattrs_len || !xattrs_find(xattrs_of(&item, query->data), XATTR_ACL, &xattr))
		return (struct acl){ 0 };
	return (struct acl){ (char *)xattr.value, xattr.len };
}

static bool has_other_acl(uint64_t ino, struct acl theirs, bool but_for_mode)
{
	char *ours = xmalloc(theirs.len + 1);
	const int len = vfs_getxattr(ino, XATTR_ACL, ours, theirs.len + 1);
	bool is_same = theirs.len ? len == (int)theirs.len : len == -ENODATA;

	if (is_same && theirs.len)
		is_same = but_for_mode ? acl_same_but_for_mode((struct acl){ ours, theirs.len }, theirs)
				       : !memcmp(ours, theirs.data, theirs.len);
	free(ours);
	return !is_same;
}

uint32_t refresh_mode(uint64_t ino, const struct stat_query *query)
{
	const struct acl theirs = acl_of(query);

	return theirs.len && has_other_acl(ino, theirs, true) ? acl_safe_mode(theirs, query->stamp.mode)
							      : query->stamp.mode;
}

/* Whether the inode can go on, with new content. */
static bool is_same_file(const struct known *known, const struct attr *attr, const struct stat_query *query)
{
	const struct stamp *was = &known->revision.stamp, *now = &query->stamp;

	if (!S_ISREG(now->mode) || !S_ISREG(was->mode) || (attr->nlink > 1 && now->ino != was->ino))
		return false;
	return revision_is_jobs(&known->revision) || attr->nlink > 1 ||
	       (now->uid == was->uid && now->gid == was->gid && !has_other_acl(attr->ino, acl_of(query), false));
}

/* Returns 1 if the name is to lead to another inode, or to none. */
static int judge_file(const struct known *known, struct adoption *adoption)
{
	const struct stat_query *query = adoption->found;
	const uint64_t ino = known->there.ino;
	struct inode_state state;
	char *name;
	int err;

	changelog_describe(&ino, 1, &state, &name);
	free(name);
	if (state.err || (S_ISREG(state.attr.mode) && !(state.flags & INODE_BACKED)) ||
	    known->revision.flags & REVISION_GAPS)
		return state.err ? state.err : -EBUSY;
	adoption->old_version = state.attr.version;
	/* What the job has written stays, for `down` to write it again. An empty file is only a signal. */
	if (!S_ISREG(query->stamp.mode) && revision_is_jobs(&known->revision) && state.attr.size)
		return 0;
	if (!is_same_file(known, &state.attr, query)) {
		adoption->keeps_old = S_ISREG(state.attr.mode) && revision_is_jobs(&known->revision) && state.attr.size;
		return 1;
	}
	err = flusher_renew(ino);
	adoption->keeps_old = err == -E_CHANGED_EXTERNALLY;
	if (err == -EBUSY && stamp_has_content(&query->stamp, &known->revision.stamp))
		return 0;
	return err == -EBUSY || adoption->keeps_old ? 1 : err;
}

static int refresh_at(uint64_t dir, const char *name, unsigned int depth);

/* A directory goes only if it was there before the job, and nothing of the job's is left in it. */
static int judge_dir(const struct known *known, unsigned int depth)
{
	struct backing_dentry at = { 0 };

	while (depth < MOST_DEPTH && !pace.stopped && index_next_in(known->there.ino, &at))
		refresh_at(at.dir, at.name.text, depth + 1);
	return revision_was_found(&known->revision) && !index_next_in(known->there.ino, &(struct backing_dentry){ 0 });
}

static bool can_be_shown(uint32_t mode)
{
	return S_ISREG(mode) || S_ISDIR(mode) || S_ISLNK(mode) || S_ISFIFO(mode);
}

static int follow(struct adoption *adoption, struct known *known, unsigned int depth)
{
	int result = 1;

	if (S_ISDIR(known->there.type)) {
		result = judge_dir(known, depth);
		*known = know(adoption->dir, adoption->name);
		result &= known->there.ino == adoption->old.ino;
	} else if (known->there.ino) {
		result = check_at_rest(adoption->dir, adoption->name, known);
		result = result ? result : judge_file(known, adoption);
	}
	if (result <= 0)
		return result;
	adoptions_lock();
	result = check_at_rest(adoption->dir, adoption->name, known);
	if (!result)
		result = adopt(adoption);
	adoptions_unlock();
	return result;
}

/* -ESTALE if the mount has another inode there than the backing index, as for a name that is excluded. */
static int check_on_mount(uint64_t dir, const char *name, const struct known *known)
{
	struct found found = { 0 };
	const int err = vfs_lookup(dir, name, &found);

	return err && err != -ENOENT ? err : (err ? 0 : found.attr.ino) == known->there.ino ? 0 : -ESTALE;
}

/* Whether that is worth a pause. A result that is missing stays on the mount, and would cost one at every look. */
static bool may_be_saving(const struct known *known, const struct stamp *found)
{
	if (!known->there.ino || S_ISDIR(known->there.type))
		return false;
	if (found->mode)
		return found->size < known->revision.stamp.size;
	return !revision_is_jobs(&known->revision) || !known->revision.stamp.size;
}

static int refresh_at(uint64_t dir, const char *name, unsigned int depth)
{
	struct known known = know(dir, name);
	struct stat_query query = { .dir = dir };
	struct adoption adoption = { dir, name, known.there, .found = &query };
	uint64_t hash;
	uint32_t tag;
	int err;

	if (temp_name_parse(name, &tag, &hash) || name_is_hidden(name) || !(query.path = index_path(dir, name)))
		return 0;
	backing_stat(&query, 1, 0);
	err = query.err;
	if (!err && !is_as_known(&known, &query.stamp)) {
		err = check_at_rest(dir, name, &known);
		err = err ? err : check_on_mount(dir, name, &known);
		query.dir = dir;
		if (!err && !depth && may_be_saving(&known, &query.stamp))
			fiber_sleep(SAVING_NS);
		if (!err)
			backing_stat(&query, 1, NSOP_FULL_STAT);
		err = err ? err : query.err;
		if (!err && !can_be_shown(query.stamp.mode))
			query.stamp.mode = 0;
		if (!err && !is_as_known(&known, &query.stamp))
			err = follow(&adoption, &known, depth);
	}
	free((char *)query.path);
	free(query.data);
	return err == -ESTALE || err == -E_OURS || err == -EACCES ? 0 : err;
}

int refresh_name(uint64_t dir, const char *name)
{
	adoptions_settle(dir);
	return refresh_at(dir, name, 0);
}

int refresh_inode(uint64_t ino)
{
	struct backing_dentry at = { 0 };
	int err = 0;

	for (size_t i = 0; i < MOST_NAMES && !err && index_next_name_of(ino, &at); i++)
		err = refresh_at(at.dir, at.name.text, 0);
	return err;
}

struct listed_names {
	uint64_t dir, *hashes;
	size_t count;
	int err;
};

static void take_listed(void *arg, const char *name)
{
	struct listed_names *listed = arg;
	int err = 0;

	listed->hashes = array_grow(listed->hashes, listed->count, sizeof(*listed->hashes));
	listed->hashes[listed->count++] = entry_hash(name);
	if (!pace.stopped && !index_lookup(listed->dir, name, &(struct backing_dentry){ 0 }))
		err = refresh_at(listed->dir, name, 0);
	listed->err = listed->err ? listed->err : err;
	pass_yield();
}

static int by_hash(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

static int list_again(struct listed_names *listed)
{
	int err = import_each_name(listed->dir, take_listed, listed);
	unsigned int depth = 0;

	if (err)
		return err;
	pass_sort(listed->hashes, listed->count, sizeof(*listed->hashes), by_hash);
	for (struct backing_dentry at = { 0 }; !pace.stopped && index_next_in(listed->dir, &at); pass_yield()) {
		if (listed->count && bsearch(&at.hash, listed->hashes, listed->count, sizeof(at.hash), by_hash))
			continue;
		/* One pause serves them all. */
		err = refresh_at(at.dir, at.name.text, depth);
		depth |= !index_lookup(at.dir, at.name.text, &(struct backing_dentry){ 0 });
		listed->err = listed->err ? listed->err : err;
	}
	return listed->err;
}

int64_t refresh_listing(uint64_t dir, int64_t *listed_ns)
{
	struct listed_names listed = { .dir = dir };
	struct stat_query query = { 0 };
	const bool is_first = import_is_unlisted(dir);
	int64_t changed_ns;

	adoptions_settle(dir);
	if (!(query.path = index_path(dir, ".")))
		return 0;
	backing_stat(&query, 1, 0);
	free((char *)query.path);
	changed_ns = query.stamp.ctime_ns;
	if (query.err || (changed_ns && changed_ns == *listed_ns))
		return query.err;
	*listed_ns = llabs(realtime_ns() - changed_ns) > SETTLED_NS ? changed_ns : 0;
	/* The listing that follows imports it, but removes nothing that a lookup has brought. */
	if (is_first && !index_next_in(dir, &(struct backing_dentry){ 0 }))
		return 0;
	if (is_first || list_again(&listed))
		*listed_ns = 0;
	free(listed.hashes);
	return (int64_t)listed.count;
}
