/* This node's range of the entries of each split directory (split.h), and its record of that. */
#ifndef STAGEFS_META_NAMES_SHARD_H
#define STAGEFS_META_NAMES_SHARD_H

#include "fs/proto/names.h"

/* -ENOENT if there is none. */
int shard_get(uint64_t dir, struct shard *shard);
/* The first directory above `*dir` that has a record. */
int shard_next(uint64_t *dir);
/* Whether this node knows that its copies of the directory's entries have become the true ones. */
bool shard_is_final(uint64_t dir);

/* These two work within a change of the database. */
void shard_put(uint64_t dir, const struct shard *shard);
void shard_note_change(const struct step *step, int64_t time_ns);
/* Each is a change of its own. */
int shard_save(uint64_t dir, const struct shard *shard, bool is_new);
int shard_delete(uint64_t dir);

/* Whether the directory's entries here are a shard, and do not lie with its inode. */
static inline bool held_as_shard(uint64_t dir)
{
	return !home_is_here(dir) || dir_is_split(dir);
}

/*
 * 0 if this node holds that hash of the directory, and -EREMOTE if not. Away from home, that takes it on trust that the
 * directory is split: only a caller who has learnt so asks there.
 */
int shard_check(uint64_t dir, uint64_t hash);
/* Deletes some of the directory's entries here, with `spares_own` none of this node's range. Returns how many. */
int shard_prune(uint64_t dir, bool spares_own);
/* Deletes all that a split has left at home. Waits. */
int shard_prune_home(uint64_t dir);

#endif
