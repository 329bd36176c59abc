/*
 * A mover does one node's work in one pass of a transfer. It reports to the leader as it goes, and ends when the leader
 * says so, or no longer answers.
 */
#ifndef STAGEFS_STAGING_COPY_MOVER_H
#define STAGEFS_STAGING_COPY_MOVER_H

#include "staging/common/request.h"
#include "staging/copy/message.h"
#include "staging/copy/options.h"
#include "staging/copy/spool.h"
#include "staging/copy/wait_group.h"

/* Finished files that wait for their names: commit.c. */
struct batch_queue {
	struct list queue;
	size_t nr_items;
	uint64_t bytes;
	bool running, hurry;
	bool committed; /* --atomic holds nothing back any more */
	struct waitq changed;
};

/* One inode number for each entry that leads to this node: inode_scan.c. */
struct entry_count {
	uint64_t *inos;
	size_t count, room, done;
};

struct mover {
	struct list link;
	uint64_t id;	   /* of the pass */
	uint64_t instance; /* see struct join_req */
	struct options options;
	uint32_t via[2]; /* whose worker touches each end, where that is outside the mount */

	enum stop stop;
	int64_t stop_ns;
	bool hung; /* the worker did not come back after the stop */
	bool joining, ended;
	int err;	  /* of joining or reporting; the leader cannot count on this mover */
	int64_t heard_ns; /* when the leader last counted on it */
	size_t users;
	struct waitq changed;

	/* Not yet reported */
	uint64_t counts[NR_COUNTS];
	json_t *notes;
	size_t notes_bytes;
	struct mutex reporting;
	uint64_t nr_reports;

	/* The latest phase */
	struct mutex in_phase;
	uint64_t phase_serial;
	int phase_result;

	uint32_t lost; /* LOST_ bits that were warned of */
	uint64_t nr_changes;
	struct semaphore walkers, examiners, senders, drivers;
	struct batch_queue commits;
	struct spool held, other_names, removals, leftovers, dirs;
	struct entry_count entries;
};

void movers_init(void);
/* Interrupts all movers, and waits until the deadline for them to leave. */
void movers_stop(int64_t deadline_ns);

/* For join.c: a mover with one user, which is still joining. */
struct mover *mover_new(uint64_t id);
/* Sends its reports until it has ended and has no users, and then frees it. */
void mover_run(struct mover *mover);
void mover_stop(struct mover *mover, enum stop stop);

/* Returns NULL unless the node has joined. */
struct mover *mover_find(uint64_t id);
void mover_put(struct mover *mover);
/* After its last phase. */
void mover_end(struct mover *mover);
/* Brings the leader up to date. Returns an error if anything may not have reached it. */
int mover_report(struct mover *mover);
/* Reports even with nothing to say, and so learns whether the transfer has stopped. */
void mover_catch_up(struct mover *mover);
/* False once the leader may have given the work to others: a node that was paused or cut off must change no target. */
bool mover_may_act(struct mover *mover);
/* When, by realtime_ns(), this node last found that it had been paused as a leader; or 0. */
int64_t mover_latest_pause_ns(void);

/* As staging_call(). A node that turns out to be lost stops the pass. */
int mover_call(struct mover *mover, uint32_t node, uint32_t op, struct rpc *call);
/* The same, with the packed batch added to the end of the payload. */
int mover_call_with_batch(struct mover *mover, uint32_t node, uint32_t op, struct rpc *call, const struct batch *batch);

/* Waits until --bwlimit lets the job move so much. Returns -ECANCELED if the transfer stops. */
int mover_throttle(struct mover *mover, uint64_t bytes);
/* Counts changes that are about to be made. Returns WITH_TICKET once they are enough to be worth one big flush. */
uint32_t mover_flush_policy(struct mover *mover, size_t changes);

/* loss.c */

/* Whether it was lost when the pass began. */
bool mover_knows_lost(const struct mover *mover, uint32_t node);
/* The node, or this one in its place. */
uint32_t mover_living(const struct mover *mover, uint32_t node);
/* Stops the pass, unless it is the last. */
void mover_meet_loss(struct mover *mover);
/* After an EIO on the mount: whether a lost node explains it. A new one stops the pass. */
bool mover_blames_loss(struct mover *mover);
/* Whether any of a file's chunks is on a node that the pass knows to be lost. */
bool mover_misses_data(const struct mover *mover, uint64_t ino);

/* notes.c: what the user is told. */

#define LOST_CAUSE "Some or all of the file is on a node that does not answer"

/* A path as the user knows it, which the caller frees. */
char *note_path(const struct mover *mover, const struct batch *batch, const struct item *item, enum end end);
/* `step` is what was being done: "reading", "flushing". */
void note_failure(struct mover *mover, const struct batch *batch, const struct item *item, const char *step);
/* The walk of the batch's directory has gone past a lost shard: the leader looks for what was named there. */
void note_lost_names(struct mover *mover, const struct batch *here);
/* The text follows the source's path. */
void note_warning(struct mover *mover, const struct batch *batch, const struct item *item, const char *format, ...)
	__attribute__((format(printf, 4, 5)));
/* One warning in the whole transfer for each LOST_ bit. */
void note_lost(struct mover *mover, const struct batch *batch, uint32_t lost);
/* Likewise, for a `bit` above those. */
void note_once(struct mover *mover, uint32_t bit, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* What --dry-run would copy, or delete if the item has no source. */
void note_plan(struct mover *mover, const struct batch *batch, const struct item *item);

#endif
