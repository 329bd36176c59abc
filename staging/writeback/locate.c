/* Tells readers where a revision lies, and finds out why a file is not what they were told. See content.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/client/vfs.h"
#include "fs/cluster/job.h"
#include "staging/writeback/compare.h"
#include "staging/writeback/content.h"
#include "staging/writeback/in_place.h"
#include "staging/writeback/oplog.h"
#include "staging/writeback/report.h"
#include "staging/writeback/watch.h"

#define EXTENTS_PER_CALL 256
#define GROWING_SLOTS 64
#define GROWING_NS (2 * NS_PER_S)

/* Files that someone else has just been seen to append to. They may never stand still for as long as a read takes. */
static struct {
	uint64_t ino;
	int64_t until_ns;
} growing[GROWING_SLOTS];

/* A file that is being looked at. */
struct recheck_lock {
	struct table_link by_ino;
	unsigned int refs;
	struct mutex mutex;
};

static struct table checks;

static void note_growing(uint64_t ino)
{
	growing[ino % GROWING_SLOTS].ino = ino;
	growing[ino % GROWING_SLOTS].until_ns = monotonic_ns() + GROWING_NS;
}

static bool is_growing(uint64_t ino)
{
	return growing[ino % GROWING_SLOTS].ino == ino && monotonic_ns() < growing[ino % GROWING_SLOTS].until_ns;
}

static int find_source(uint64_t ino, uint32_t number, struct revision_location *source)
{
	struct revision revision;
	struct backing_dentry name;

	if (!revision_get(ino, number, &revision) || !(revision.flags & (REVISION_TEMP | REVISION_GAPS)) ||
	    revision.flags & REVISION_SPARE)
		if (!revision_latest(ino, &revision))
			return -ESTALE;
	if (!index_revision_name(ino, revision.number, &name) ||
	    (revision.flags & REVISION_TEMP && revision.flags & REVISION_LOST))
		return -E_CHANGED_EXTERNALLY;
	*source = (struct revision_location){ index_path(name.dir, "."), name.name, revision.stamp,
					      revision.flags & REVISION_TEMP, false };
	source->may_grow = !source->is_temp && !revision.shared.bytes &&
			   (in_place_is_under_way(ino, &source->stamp.size) || is_growing(ino));
	if (source->dir && revision.flags & REVISION_UNREAD && !db_begin(DB_FREES)) {
		revision.flags &= ~(REVISION_UNREAD | REVISION_NEWCOMER);
		revision_put(&revision);
		db_commit();
	}
	return source->dir ? 0 : -E_CHANGED_EXTERNALLY;
}

int flusher_locate(uint64_t ino, uint32_t number, struct revision_location *source)
{
	uint64_t misreads;
	int err = 0;

	adoptions_settle(ino);
	while (!err && oplog_affects(ino))
		err = oplog_wait();
	if (err)
		return err;
	misreads = db_misreads();
	source->dir = NULL;
	err = unless_misread(misreads, find_source(ino, number, source));
	if (err)
		free(source->dir);
	return err;
}

static int renew(struct revision *revision, const struct stat_query *query, enum renewal how)
{
	const struct stamp *stamp = &query->stamp;
	struct attr attr = { .size = stamp->size, .used_bytes = stamp->used_bytes };
	int err;

	attr.mode = refresh_mode(revision->ino, query);
	attr.atime_ns = stamp->atime_ns;
	attr.mtime_ns = stamp->mtime_ns;
	attr.ctime_ns = stamp->ctime_ns;
	err = S_ISREG(stamp->mode) && S_ISREG(revision->stamp.mode) ? backing_renew(revision->ino, &attr, how) : -EBUSY;
	if (err)
		return err;
	if (!revision_get(revision->ino, revision->number, revision))
		return -EBUSY;
	sums_forget(revision->ino);
	if (how != RENEW_ATTRS && !stamp_has_content(stamp, &revision->stamp))
		revision->flags = (revision->flags & ~(REVISION_LOG | REVISION_TORN)) | REVISION_THEIRS;
	revision->shared.bytes = revision->shared.sum = 0;
	revision->version = attr.version;
	revision->applied.mode = attr.mode;
	revision->applied.mtime_ns = attr.mtime_ns;
	return 0;
}

static int give_up(uint64_t ino, uint32_t number, const char *path, bool removed)
{
	struct revision revision;

	if (!revision_get(ino, number, &revision) || revision.flags & REVISION_LOST || db_begin(DB_FREES))
		return -E_CHANGED_EXTERNALLY;
	revision.flags |= REVISION_LOST | REVISION_UNSHARED;
	revision_put(&revision);
	report_conflict("someone else %s %s while it was in use; what was not read before cannot be read",
			removed ? "removed" : "changed", path);
	db_commit();
	return -E_CHANGED_EXTERNALLY;
}

/* The kernel has let the reader in by the old owner and mode, and a user may rename a file that they cannot read. */
static bool has_other_rights(const struct stamp *known, const struct stamp *found)
{
	return job.allow_other && (found->uid != known->uid || found->gid != known->gid || found->mode != known->mode);
}

/* 1, 0 or -errno. */
static int is_all_stored(uint64_t ino)
{
	struct extent extents[EXTENTS_PER_CALL];
	int count;

	for (uint64_t at = 0; (count = vfs_extents(ino, at, extents, ARRAY_SIZE(extents))) > 0;
	     at = extents[count - 1].end)
		for (int i = 0; i < count; i++)
			if (volume_is_backing(extents[i].volume))
				return 0;
	return count ? count : 1;
}

static struct outside_file outside_of(const struct revision *revision, const struct stat_query *query)
{
	return (struct outside_file){ revision->ino, revision->number, query->path, query->stamp, false };
}

/*
 * What the job has written is not dropped from the stores for someone else's version; and a part of it only for a
 * reader, who could not go on otherwise. 1, 0 or -errno. Waits.
 */
static int is_last_copy(const struct revision *revision, const struct stat_query *query, bool unasked)
{
	const struct outside_file theirs = outside_of(revision, query);
	int result;

	if (!revision_is_jobs(revision) || revision->flags & REVISION_FRESH || !query->stamp.mode ||
	    stamp_has_content(&query->stamp, &revision->stamp))
		return 0;
	result = unasked ? 1 : is_all_stored(revision->ino);
	if (result <= 0 || !S_ISREG(query->stamp.mode))
		return result;
	result = compare_start(&theirs, revision->stamp.size);
	return result < 0 && result != -EACCES ? result : result <= 0;
}

static bool has_grown(const struct revision *revision, const struct stamp *found)
{
	return stamp_extends(found, &revision->stamp) && found->size > revision->stamp.size;
}

/* Whether the job's file has got no more than a chmod or a touch. is_last_copy() has compared what is stored. */
static bool is_still_ours(const struct revision *revision, const struct stamp *found)
{
	return revision_is_jobs(revision) && !(revision->flags & REVISION_FRESH) &&
	       found->size == revision->stamp.size &&
	       (stamp_has_content(found, &revision->stamp) || is_all_stored(revision->ino) > 0);
}

/*
 * Those who are reading a file may go on with its new content only where that is what they wait for: it has been
 * appended to, or it is small and has been edited in place. Returns 1 if they may go on with the old content instead.
 */
static int take_in(struct revision *revision, const struct stat_query *query, bool unasked)
{
	const struct outside_file theirs = outside_of(revision, query);
	const bool grew = has_grown(revision, &query->stamp), is_shared = revision->shared.bytes;
	const bool is_edited =
		query->stamp.ino == revision->stamp.ino && MAX(query->stamp.size, revision->stamp.size) <= CHUNK_BYTES;
	int err = renew(revision, query, is_shared || (unasked && is_edited) ? RENEW_UNDER_READERS : RENEW_UNREAD);

	if (err == -EBUSY && grew && !is_shared &&
	    (is_growing(revision->ino) || compare_last_stored(&theirs, revision->stamp.size) > 0))
		err = unasked ? renew(revision, query, RENEW_UNDER_READERS) : 1;
	if (err >= 0 && grew)
		note_growing(revision->ino);
	return err;
}

static int judge(struct revision *revision, const struct stat_query *query, bool unasked)
{
	const bool ours =
		revision->flags & REVISION_FRESH && query->stamp.mode && query->stamp.size == revision->stamp.size;
	const struct stamp expected = revision_expects(revision);
	const bool is_same = unasked && is_still_ours(revision, &query->stamp);
	const bool is_news = !is_same && !stamp_has_content(&query->stamp, &revision->stamp);
	int err = has_other_rights(&revision->stamp, &query->stamp) ? -EBUSY : 0;

	if (!err && !ours && !stamp_unchanged(&expected, &query->stamp))
		err = is_same ? renew(revision, query, RENEW_ATTRS) : take_in(revision, query, unasked);
	if (err > 0 || (err == -EBUSY && unasked))
		return MIN(err, 0);
	if (err == -EBUSY)
		return give_up(revision->ino, revision->number, query->path, !query->stamp.mode);
	if (!err && unasked && is_news)
		revision->flags = (revision->flags & ~REVISION_UNREAD) | (query->stamp.size ? REVISION_UNREAD : 0);
	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err;
	revision->stamp = query->stamp;
	if (revision->flags & REVISION_LOST)
		revision->flags &= ~(REVISION_LOST | REVISION_UNSHARED);
	revision_put(revision);
	return db_commit();
}

static char *path_of_latest(uint64_t ino, struct revision *revision)
{
	struct backing_dentry name;

	if (!revision_latest(ino, revision) || !index_revision_name(ino, revision->number, &name))
		return NULL;
	return index_path(name.dir, name.name.text);
}

/* Returns 1 if a operation of ours came in between. */
static int recheck_once(uint64_t ino, bool unasked)
{
	const uint64_t move_clock = oplog_move_clock(), misreads = db_misreads();
	struct revision before, after;
	struct stat_query query = { .path = path_of_latest(ino, &before) };
	char *path_after;
	int last_copy, err;

	if (!query.path)
		return unless_misread(misreads, -E_CHANGED_EXTERNALLY);
	backing_stat(&query, 1, NSOP_FULL_STAT);
	last_copy = query.err ? query.err : is_last_copy(&before, &query, unasked);
	path_after = path_of_latest(ino, &after);
	if (db_misreads() != misreads)
		err = -EIO;
	else if (in_place_is_under_way(ino, &(uint64_t){ 0 }))
		err = 0;
	else if (oplog_affects(ino) || move_clock != oplog_move_clock() || !path_after ||
		 strcmp(path_after, query.path) != 0 || memcmp(&before, &after, sizeof(before)) != 0)
		err = 1;
	else
		err = last_copy < 0 ? last_copy : last_copy ? -E_CHANGED_EXTERNALLY : judge(&after, &query, unasked);
	free(path_after);
	free((char *)query.path);
	free(query.data);
	return unless_misread(misreads, err);
}

static int recheck(uint64_t ino, bool unasked)
{
	struct recheck_lock *check = table_find(&checks, ino, 0, struct recheck_lock, by_ino);
	int err = 1;

	if (!check) {
		check = xcalloc(1, sizeof(*check));
		table_insert(&checks, &check->by_ino, ino, 0);
	}
	check->refs++;
	mutex_lock(&check->mutex);
	while (err > 0)
		if (!oplog_affects(ino))
			err = recheck_once(ino, unasked);
		else if (oplog_wait())
			err = -EIO;
	mutex_unlock(&check->mutex);
	if (!--check->refs) {
		table_remove(&checks, &check->by_ino);
		free(check);
	}
	return err;
}

int flusher_recheck(uint64_t ino)
{
	adoptions_settle(ino);
	return recheck(ino, false);
}

int flusher_renew(uint64_t ino)
{
	return recheck(ino, true);
}

bool flusher_root_is_there(void)
{
	struct stat_query query = { .path = job.backing_path };

	backing_stat(&query, 1, 0);
	return !query.err && S_ISDIR(query.stamp.mode);
}
