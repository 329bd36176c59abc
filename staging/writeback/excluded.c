/*
 * Changes to excluded names are forgotten. A name can cease to be excluded, below a directory that is renamed or by
 * other patterns at a resume, and is then noted again. What is renamed to an excluded name is hidden in the backing
 * directory, and goes at the job's end, unless it was there before the job.
 */
#include <sodium.h>
#include <stdlib.h>

#include "staging/writeback/pass.h"

/* The sum of the --exclude patterns, if they are not those of the job so far and names are still to be noted again. */
static uint64_t new_patterns;

struct renoting {
	struct flush_pass *pass;
	int result; /* how many, or -errno */
};

/* Has a name noted that may have stayed there only because it was excluded. */
static enum walk_step renote_if_spared(void *arg, const struct backing_dentry *name)
{
	struct renoting *renoting = arg;
	const struct dirty_entry *entry = pass_find_entry(renoting->pass, name->dir, name->hash);
	int err;

	if (name_is_hidden(name->name.text))
		return WALK_PAST;
	if ((entry && entry->seq) || !dirty_name_is_excluded(renoting->pass, name))
		return WALK_INTO;
	err = changelog_renote_name(name->dir, name->name.text);
	renoting->result = err ? err : renoting->result + 1;
	return err ? WALK_STOP : WALK_INTO;
}

static int renote_below(struct flush_pass *pass, uint64_t dir)
{
	struct renoting renoting = { pass, changelog_renote(dir, true) };

	if (renoting.result >= 0)
		pass_walk(dir, renote_if_spared, &renoting);
	return renoting.result;
}

static int record_patterns(uint64_t sum)
{
	const struct index_key key = index_key(KEY_PATTERNS, 0, 0, 0);
	int err = db_begin(DB_FREES);

	if (err)
		return err;
	db_put(DB_BACKING, DB_BYTES(key), DB_BYTES(sum));
	return db_commit();
}

int excluded_init(char *const *excludes, size_t count)
{
	const struct index_key key = index_key(KEY_PATTERNS, 0, 0, 0);
	uint64_t sum = 1, recorded = 0;

	for (size_t i = 0; i < count; i++)
		sum = place_of(sum, excludes[i]) | 1;
	if (unless_absent(db_read(DB_BACKING, DB_BYTES(key), &recorded, sizeof(recorded))))
		return -EIO;
	new_patterns = recorded != sum && job.incarnation > 1 ? sum : 0;
	return recorded == sum ? 0 : record_patterns(new_patterns ? 0 : sum);
}

static int renote_all(void)
{
	const int noted = changelog_renote(ROOT_INO, true), err = noted < 0 ? noted : record_patterns(new_patterns);

	if (!err)
		new_patterns = 0;
	return err ? err : noted;
}

bool excluded_may_uncover(const struct dirty_inode *dir)
{
	return dir->ino != ROOT_INO && dir->name && dir->alive && !dir->excluded && dirty_inode_was_moved(dir);
}

bool excluded_renote(struct flush_pass *pass)
{
	bool added = false;

	pass_for_each_inode(inode, pass) {
		int noted = 0;

		if (inode->ino == ROOT_INO)
			noted = new_patterns ? renote_all() : 0;
		else if (pass->filter->count && excluded_may_uncover(inode) && !inode->below_moved)
			noted = renote_below(pass, inode->ino);
		if (noted < 0)
			pass_set_status(pass, &inode->status, FAILED, -EHOSTDOWN);
		/* This pass does not know what is below it, which may be the successor of what is to be removed. */
		if (noted) {
			inode->holds_moves = true;
			pass_set_status(pass, &inode->status, AGAIN, 0);
			pass->barrier_ns = INT64_MIN;
		}
		added |= noted > 0;
	}
	return added;
}

static enum walk_step stop_if_found(void *unused, const struct backing_dentry *name)
{
	struct revision revision;

	(void)unused;
	return revision_get(name->ino, name->revision, &revision) && revision_was_found(&revision) ? WALK_STOP
												   : WALK_INTO;
}

/* Whether it is the last name of something that was there before the job, or holds such a thing. */
static bool holds_found(const struct backing_dentry *name)
{
	struct revision latest = { 0 };
	struct backing_dentry best;

	if (S_ISDIR(name->type))
		return stop_if_found(NULL, name) == WALK_STOP || pass_walk(name->ino, stop_if_found, NULL);
	for (struct revision at = { 0 }; revision_next(name->ino, &at);)
		if (!(at.flags & (REVISION_TEMP | REVISION_FRESH)) && index_revision_name(at.ino, at.number, &best))
			latest = at;
	return latest.ino && latest.number == name->revision && revision_was_found(&latest) &&
	       name_is_hidden(best.name.text);
}

static bool is_taken(uint64_t dir, const char *name)
{
	struct stat_query query = { .path = index_path(dir, name) };
	struct backing_dentry there;

	backing_stat(&query, query.path != NULL, 0);
	free((char *)query.path);
	return query.err || query.stamp.mode || index_lookup(dir, name, &there);
}

/* It stays in the directory where it is, since the one that it has on the mount may be excluded too. */
static void reveal(struct flush_pass *pass, const struct backing_dentry *hidden, const char *name)
{
	struct queued_op queued = { .record = { .kind = NSOP_RENAME, .from = *hidden } };
	char *path;
	int err;

	queued.record.to = dentry_make(
		hidden->dir, is_taken(hidden->dir, name) ? conflict_name(name, randombytes_random()).text : name,
		hidden->ino, hidden->revision, hidden->type);
	dirs_enter(pass, hidden->dir);
	err = oplog_run_now(&queued);
	path = index_path(hidden->dir, queued.record.to.name.text);
	if (err && err != -E_CHANGED) {
		pass_error(pass, "cannot give back the name", path, err);
	} else if (!err && !db_begin(DB_FREES)) {
		report_conflict("%s was there before the job, and is kept although it was given an excluded name",
				path);
		db_commit();
	}
	free(path);
}

void excluded_keep_found(struct flush_pass *pass)
{
	for (struct backing_dentry hidden = { 0 }; index_next_hidden(&hidden); pass_yield()) {
		struct inode_state state;
		char *name;

		if (!holds_found(&hidden))
			continue;
		changelog_describe(&hidden.ino, 1, &state, &name);
		if (state.err && state.err != -ESTALE)
			pass_error(pass, "cannot finish changing", job.backing_path, state.err);
		else if (state.attr.nlink)
			reveal(pass, &hidden, name);
		free(name);
	}
}
