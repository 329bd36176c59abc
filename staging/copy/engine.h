/*
 * The way of a file through the engine:
 *
 *   walk.c      lists directories, each on the node where that is cheapest
 *   examine.c   compares source, target and sync state, and decides
 *   place.c     picks the node for the copy
 *   small.c     copies whole batches; large.c and piece.c split one file among nodes
 *   commit.c      flushes, renames, flushes again, records, and frees
 *   keep.c      says which of the replaced files are kept; fence.c spares another leader's work
 *   remains.c   saves what is left of a file that has gaps
 *   links.c     makes the further names of hard-linked files
 *   inode_scan.c    finds what has lost its directory with a node; remove_temps.c clears up after that node
 *   phases.c    ends a transfer: what must wait until all nodes have copied
 *
 * Work is handed on by calls that return when it is done, so the end of the walk is the end of all copying. Unless a
 * function says otherwise it takes its batch over, accepts NULL, and reports failures itself.
 */
#ifndef STAGEFS_STAGING_COPY_ENGINE_H
#define STAGEFS_STAGING_COPY_ENGINE_H

#include "staging/copy/dispatch.h"
#include "staging/copy/join.h"

#define MOST_ATTEMPTS 3

/* phases.c */

enum phase {
	PHASE_SETTLE, /* every copy so far has been committed, or is held for --atomic */
	PHASE_COMMIT,
	PHASE_ABANDON,
	PHASE_LINKS,
	PHASE_REMOVE,
	PHASE_DIRS, /* see finish_dirs() for its argument and result */
	PHASE_END,
};

void engine_init(void);
/*
 * Before a directory is filled, gives it its ACLs, or the mode and group that the job has chosen: new files inherit
 * from them, and may rely on them to stay unseen. The batch, whose item is the directory, stays the caller's.
 */
void begin_dir(struct mover *mover, struct batch *dir);

/* --replicate, which staging/prefetch carries out. Both are called only for targets in the mount. */
struct replicator {
	/* Starts, in `group`, to pass on a range of the temporary file that has just been written. */
	void (*written)(struct mover *mover, struct wait_group *group, const struct item *item, uint64_t offset,
			uint64_t len);
	/* Gives every node what it lacks of these files, which have their names. The batch stays the caller's. */
	void (*committed)(struct mover *mover, const struct batch *batch);
};

extern const struct replicator *replicator;

/* walk.c */

/* A directory that is being walked, or the paths that the user named. */
struct tree_walk;

void walk_init(void);
struct tree_walk *walk_begin(struct mover *mover);
/* Starts on named paths: one batch after another, best sorted by directory. */
void walk_named(struct tree_walk *walk, struct batch *batch);
/* Waits for all that was started, and frees the walk. */
void walk_end(struct tree_walk *walk);
/* For examine.c: starts on one of the walk's directories. The batch stays the caller's. */
void walk_into(struct tree_walk *walk, const struct batch *batch, const struct item *item);

/* remove_temps.c */

/* The page of a target directory after the one that `request` had, which the caller frees; or NULL. */
char *list_target_page(struct mover *mover, struct batch *here, struct request *request);
/* Removes this job's temporary files from a tree outside the mount. */
void remove_temps(struct mover *mover, const char *target);

/* examine.c */

/* The batch has names only. */
void examine(struct mover *mover, struct tree_walk *walk, struct batch *batch);
/* In type, size and time, of which a file system may drop the nanoseconds. */
bool looks_alike(const struct stamp *source, const struct stamp *target);
/* Whether a file on the mount is just as it was staged in or out, so that nothing is lost with it. */
bool target_has_copy(const struct stamp *target);
/* For a resumed stage-in: drops the item, with a warning, if `target` is work that is newer than the command. */
void spare_if_newer(struct mover *mover, const struct batch *batch, struct item *item, const struct stamp *target);

/* place.c */

void place_init(void);
/* Sends each file to its node, and waits for the copies. */
void place_and_copy(struct mover *mover, struct batch *batch);
uint32_t place_piece(struct mover *mover, const struct batch *batch, uint64_t offset, uint64_t len);

/* small.c: these leave the batch with the caller. */

/* Copies on this node, and queues the results for their commit. Empties the batch. */
void copy_here(struct mover *mover, struct batch *batch);
/* Gives each target its source's mode, times and attributes. */
void copy_attrs(struct mover *mover, struct batch *batch, uint32_t flags);
/* Before another try at sources that changed: stamps them again, or fails them. */
void copy_again(struct mover *mover, struct batch *batch, uint32_t flags);

/* large.c and piece.c: for a batch's only item, which stays with the caller. */

uint64_t piece_bytes(uint64_t file_bytes);
/* Leaves the result in the item, and returns the step at which it failed. */
const char *large_copy(struct mover *mover, struct batch *batch);
/* Whether a target that is said to be current has the source's content. */
bool large_compare(struct mover *mover, struct batch *batch);

enum piece_step {
	STEP_READING,
	STEP_WRITING,
	STEP_FLUSHING,
	STEP_VERIFYING,
};

void piece_init(void);
/* Copies a piece, or compares it if the item is current. `old_nonce` names the copy that the target now is, or is 0. */
struct piece_result piece_run(struct mover *mover, const struct batch *batch, uint64_t offset, uint64_t old_nonce);

/* remains.c */

/* Those items that have failed for a gap get -E_INCOMPLETE, and the rest of them is saved. The batch stays the
 * caller's. */
void remains_save(struct mover *mover, struct batch *batch);

/* commit.c */

/* Takes out the items that have failed, reports them, and clears up after them. The batch stays the caller's. */
void drop_failed(struct mover *mover, struct batch *batch, const char *step);
/* Queues files that are whole under their temporary names, or current. */
void commit_add(struct mover *mover, struct batch *batch);
void commit_wait(struct mover *mover);
/* Commits what --atomic has held back. */
void commit_held(struct mover *mover);
/* --remove. */
void remove_sources(struct mover *mover, struct batch *batch);

/* keep.c and fence.c: the batch stays the caller's. */

bool target_is_foreign(const struct item *item);
/* Gives the items their flags for DO_COMMIT. */
void keep_plan(struct mover *mover, struct batch *batch);
/* The same for DO_MAKE_DIR. */
uint32_t keep_flags_for_dir(const struct options *options);
/* After either: warns of what was kept, and counts it. */
void keep_tell(struct mover *mover, const struct batch *batch, const struct item *item);

/* The answer to OP_RIVALS: whether another leader has run a later command. */
enum rivals {
	RIVALS_NONE,
	RIVALS_UNKNOWN,
	RIVALS_LED,
};

/* Fails the items whose targets, when they were examined, may have been another leader's work. */
void fence_check(struct mover *mover, struct batch *batch);
/* DO_COMMIT, which fails those whose targets may have become that since. */
void fence_commit(struct mover *mover, struct batch *batch);

/* links.c */

void links_init(void);
/* Takes out the files of which another name is being copied already. The batch stays the caller's. */
void links_claim(struct mover *mover, struct batch *batch);
/* These files will not arrive, so their other names must be copied. The batch stays the caller's. */
void links_give_up(struct mover *mover, const struct batch *batch);
void links_make(struct mover *mover, struct batch *batch);

#endif
