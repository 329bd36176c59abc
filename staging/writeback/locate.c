/* Tells readers where an edition lies, and finds out why a file is not what they were told. See content.h. */
#include <stdlib.h>
#include <string.h>

#include "fs/client/vfs.h"
#include "fs/cluster/job.h"
#include "staging/writeback/acts.h"
#include "staging/writeback/content.h"
#include "staging/writeback/news.h"

#define EXTENTS_PER_CALL 256

/* A file that is being looked at. */
struct check {
	struct table_link by_ino;
	unsigned int refs;
	struct mutex mutex;
};

static struct table checks;

static int find_source(uint64_t ino, uint32_t number, struct source *source)
{
	struct edition edition;
	struct shadow name;

	if (!edition_get(ino, number, &edition) || !(edition.flags & (EDITION_DRAFT | EDITION_GAPS)) ||
	    edition.flags & EDITION_SPARE)
		if (!edition_latest(ino, &edition))
			return -ESTALE;
	if (!shadow_of_edition(ino, edition.number, &name) ||
	    (edition.flags & EDITION_DRAFT && edition.flags & EDITION_LOST))
		return -E_CHANGED_OUTSIDE;
	*source =
		(struct source){ shadow_path(name.dir, "."), name.name, edition.stamp, edition.flags & EDITION_DRAFT };
	return source->dir ? 0 : -E_CHANGED_OUTSIDE;
}

int keeper_locate(uint64_t ino, uint32_t number, struct source *source)
{
	uint64_t misreads;
	int err = 0;

	while (!err && acts_touch(ino))
		err = acts_wait();
	if (err)
		return err;
	misreads = db_misreads();
	source->dir = NULL;
	err = unless_misread(misreads, find_source(ino, number, source));
	if (err)
		free(source->dir);
	return err;
}

static int renew(struct edition *edition, const struct stamp *stamp)
{
	struct attr attr = { .size = stamp->size, .used_bytes = stamp->used_bytes, .mode = stamp->mode };
	int err;

	attr.atime_ns = stamp->atime_ns;
	attr.mtime_ns = stamp->mtime_ns;
	attr.ctime_ns = stamp->ctime_ns;
	err = S_ISREG(stamp->mode) && S_ISREG(edition->stamp.mode) ? backing_renew(edition->ino, &attr) : -EBUSY;
	if (err)
		return err;
	if (!edition_get(edition->ino, edition->number, edition))
		return -EBUSY;
	edition->version = attr.version;
	edition->given.mode = attr.mode;
	edition->given.mtime_ns = attr.mtime_ns;
	return 0;
}

static int give_up(uint64_t ino, uint32_t number, const char *path, bool removed)
{
	struct edition edition;

	if (!edition_get(ino, number, &edition) || edition.flags & EDITION_LOST || db_begin(DB_FREES))
		return -E_CHANGED_OUTSIDE;
	edition.flags |= EDITION_LOST | EDITION_UNSHARED;
	edition_put(&edition);
	news_conflict("someone else %s %s while it was in use; what was not read before cannot be read",
		      removed ? "removed" : "changed", path);
	db_commit();
	return -E_CHANGED_OUTSIDE;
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

/* What the job has written is not dropped from the stores for someone else's version. 1, 0 or -errno. Waits. */
static int is_last_copy(const struct edition *edition, const struct stamp *found)
{
	if (!edition->number || edition->flags & EDITION_FRESH || !found->mode ||
	    stamp_has_content(found, &edition->stamp))
		return 0;
	return is_all_stored(edition->ino);
}

static int judge(struct edition *edition, const struct look *look)
{
	const bool ours = edition->flags & EDITION_FRESH && look->stamp.mode && look->stamp.size == edition->stamp.size;
	const struct stamp expected = edition_expects(edition);
	int err = has_other_rights(&edition->stamp, &look->stamp) ? -EBUSY : 0;

	if (!err && !ours && !stamp_unchanged(&expected, &look->stamp))
		err = renew(edition, &look->stamp);
	if (err == -EBUSY)
		return give_up(edition->ino, edition->number, look->path, !look->stamp.mode);
	if (!err)
		err = db_begin(DB_FREES);
	if (err)
		return err;
	edition->stamp = look->stamp;
	if (edition->flags & EDITION_LOST)
		edition->flags &= ~(EDITION_LOST | EDITION_UNSHARED);
	edition_put(edition);
	return db_commit();
}

static char *path_of_latest(uint64_t ino, struct edition *edition)
{
	struct shadow name;

	if (!edition_latest(ino, edition) || !shadow_of_edition(ino, edition->number, &name))
		return NULL;
	return shadow_path(name.dir, name.name.text);
}

/* Returns 1 if an act of ours came in between. */
static int recheck_once(uint64_t ino)
{
	const uint64_t move_clock = acts_move_clock(), misreads = db_misreads();
	struct edition before, after;
	struct look look = { .path = path_of_latest(ino, &before) };
	char *path_after;
	int last_copy, err;

	if (!look.path)
		return unless_misread(misreads, -E_CHANGED_OUTSIDE);
	acts_look(&look, 1, DEED_ALL_ABOUT);
	last_copy = look.err ? look.err : is_last_copy(&before, &look.stamp);
	path_after = path_of_latest(ino, &after);
	if (db_misreads() != misreads)
		err = -EIO;
	else if (acts_touch(ino) || move_clock != acts_move_clock() || !path_after ||
		 strcmp(path_after, look.path) != 0 || memcmp(&before, &after, sizeof(before)) != 0)
		err = 1;
	else
		err = last_copy < 0 ? last_copy : last_copy ? -E_CHANGED_OUTSIDE : judge(&after, &look);
	free(path_after);
	free((char *)look.path);
	free(look.data);
	return unless_misread(misreads, err);
}

int keeper_recheck(uint64_t ino)
{
	struct check *check = table_find(&checks, ino, 0, struct check, by_ino);
	int err = 1;

	if (!check) {
		check = xcalloc(1, sizeof(*check));
		table_insert(&checks, &check->by_ino, ino, 0);
	}
	check->refs++;
	mutex_lock(&check->mutex);
	while (err > 0)
		if (!acts_touch(ino))
			err = recheck_once(ino);
		else if (acts_wait())
			err = -EIO;
	mutex_unlock(&check->mutex);
	if (!--check->refs) {
		table_remove(&checks, &check->by_ino);
		free(check);
	}
	return err;
}

bool keeper_top_is_there(void)
{
	struct look look = { .path = job.backing_path };

	acts_look(&look, 1, 0);
	return !look.err && S_ISDIR(look.stamp.mode);
}
