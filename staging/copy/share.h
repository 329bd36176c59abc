/*
 * A node's share of a transfer. A node joins when work first reaches it, so a small transfer troubles few nodes. It
 * reports to the leader as it goes, and leaves when the leader says so, or falls silent.
 */
#ifndef STAGEFS_STAGING_COPY_SHARE_H
#define STAGEFS_STAGING_COPY_SHARE_H

#include "staging/common/request.h"
#include "staging/copy/crew.h"
#include "staging/copy/message.h"
#include "staging/copy/options.h"
#include "staging/copy/spool.h"

enum stop {
	STOP_NONE,
	STOP_AGAIN,	  /* as the next, and then the leader starts another pass */
	STOP_INTERRUPTED, /* what is worth resuming stays */
	STOP_CANCELLED,	  /* no temporary file stays */
};

/* Name, and its key in JSON. */
#define COUNTS(X)                                                                     \
	X(FILES, "files")                                                             \
	X(BYTES, "bytes")                                                             \
	X(TOTAL_FILES, "total_files") /* found so far to need copying */              \
	X(TOTAL_BYTES, "total_bytes") /* their sizes */                               \
	X(DONE_BYTES, "done_bytes")   /* of those: copied, holes, or there already */ \
	X(REUSED_BYTES, "reused_bytes")                                               \
	X(DIRECTORIES, "directories")                                                 \
	X(UNCHANGED, "unchanged")                                                     \
	X(SKIPPED, "skipped")                                                         \
	X(REMOVED, "removed")                                                         \
	X(CONFLICTS, "conflicts")                                                     \
	X(SALVAGED, "salvaged") /* of the files: those in lost+found */               \
	X(FAILED, "failed")

#define COUNT_NUMBER(name, key) COUNT_##name,
enum count {
	COUNTS(COUNT_NUMBER) NR_PUBLIC_COUNTS,
	COUNT_UNSYNCED = NR_PUBLIC_COUNTS, /* changes to the stores that wait for the final flush */
	COUNT_LOSSES,			   /* the pass has lost a node */
	COUNT_LEFT_OUT,			   /* by patterns */
	COUNT_LANDED_BYTES,		   /* the sizes of the files that have arrived */
	NR_COUNTS,
};
#undef COUNT_NUMBER

/* Finished files that wait for their names: land.c. */
struct landing {
	struct list queue;
	size_t nr_items;
	uint64_t bytes;
	bool running, hurry;
	bool committed; /* --atomic holds nothing back any more */
	struct waitq changed;
};

/* One inode number for each entry that leads to this node: census.c. */
struct tally {
	uint64_t *inos;
	size_t count, room, done;
};

struct share {
	struct list link;
	uint64_t id; /* of the pass */
	struct options options;
	uint32_t via[2]; /* whose worker touches each end, where that is outside the mount */

	enum stop stop;
	int64_t stop_ns;
	bool hung; /* the worker did not come back after the stop */
	bool joining, ended;
	int err;	  /* of joining or reporting; the leader cannot count on this share */
	int64_t heard_ns; /* when the leader last counted on it */
	size_t users;
	struct waitq changed;

	/* Not yet reported */
	uint64_t counts[NR_COUNTS];
	json_t *notes;
	size_t notes_bytes;
	struct mutex reporting;

	uint32_t lost; /* LOST_ bits that were warned of */
	uint64_t nr_changes;
	struct slots walkers, examiners, senders, drivers;
	struct landing landing;
	struct spool held, other_names, removals, leftovers, dirs;
	struct tally tally;
};

void shares_init(void);
/* Interrupts all shares, and waits until the deadline for them to leave. */
void shares_stop(int64_t deadline_ns);

/* Joins the transfer if need be. */
int share_get(uint64_t id, struct share **found);
/* Returns NULL unless the node has joined. */
struct share *share_find(uint64_t id);
void share_put(struct share *share);
/* After its last phase. */
void share_end(struct share *share);
/* Brings the leader up to date. Returns an error if anything may not have reached it. */
int share_report(struct share *share);
/* Reports even with nothing to say, and so learns whether the transfer has stopped. */
void share_catch_up(struct share *share);
/* False once the leader may have given the work to others: a node that was paused or cut off must change no target. */
bool share_may_act(struct share *share);
/* When, by realtime_ns(), this node last found that it had been paused as a leader; or 0. */
int64_t share_latest_pause_ns(void);

int share_send(struct share *share, uint32_t node, struct message *message);
/* The batch becomes the start of the body, and args[0] its length. */
int share_send_batch(struct share *share, uint32_t node, struct message *message, const struct batch *batch);
/* The other end of that. `fn` takes the batch over; the message's body is what follows it. */
int share_serve_batch(struct message *message, int (*fn)(struct share *, struct batch *, struct message *));

/* Waits until --bwlimit lets the job move so much. Returns -ECANCELED if the transfer stops. */
int share_throttle(struct share *share, uint64_t bytes);
/* Counts changes that are about to be made. Returns WITH_TICKET once they are enough to be worth one big flush. */
uint32_t share_flush_policy(struct share *share, size_t changes);

/* loss.c */

/* Whether it was lost when the pass began. */
bool share_knows_lost(const struct share *share, uint32_t node);
/* The node, or this one in its place. */
uint32_t share_living(const struct share *share, uint32_t node);
/* Stops the pass, unless it is the last. */
void share_meet_loss(struct share *share);
/* After an EIO on the mount: whether a lost node explains it. A new one stops the pass. */
bool share_blames_loss(struct share *share);
/* Whether any of a file's chunks is on a node that the pass knows to be lost. */
bool share_misses_data(const struct share *share, uint64_t ino);

/* notes.c: what the user is told. */

#define LOST_CAUSE "It is, or is in part, on a node that does not answer"

/* A path as the user knows it, which the caller frees. */
char *note_path(const struct share *share, const struct batch *batch, const struct item *item, enum end end);
/* `step` is what was being done: "reading", "flushing". */
void note_failure(struct share *share, const struct batch *batch, const struct item *item, const char *step);
/* The text follows the source's path. */
void note_warning(struct share *share, const struct batch *batch, const struct item *item, const char *format, ...)
	__attribute__((format(printf, 4, 5)));
/* One warning in the whole transfer for each LOST_ bit. */
void note_lost(struct share *share, const struct batch *batch, uint32_t lost);
/* Likewise, for a `bit` above those. */
void note_once(struct share *share, uint32_t bit, const char *format, ...) __attribute__((format(printf, 3, 4)));
/* What --dry-run would copy. */
void note_plan(struct share *share, const struct batch *batch, const struct item *item);

#endif
