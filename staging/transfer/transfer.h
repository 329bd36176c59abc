/* Transfers as the leader keeps them: in memory while they run, and in its database from their start. */
#ifndef STAGEFS_STAGING_TRANSFER_TRANSFER_H
#define STAGEFS_STAGING_TRANSFER_TRANSFER_H

#include "fs/base/table.h"
#include "staging/common/pair.h"
#include "staging/copy/keys.h"
#include "staging/copy/mover.h"

/* A transfer only ever moves down this list. Their names are stored and shown. */
enum state {
	STATE_DRAFT,  /* its pairs are still arriving */
	STATE_QUEUED, /* behind an earlier transfer that touches the same paths */
	STATE_RUNNING,
	STATE_DONE,
	STATE_FAILED,
	STATE_INTERRUPTED,
	STATE_CANCELLED,
};

extern const char *const state_names[];

struct pair {
	uint32_t flags;
	char *path[2];
};

#define MOST_SUBTREES 64
#define MOST_LEADERS 17

/* A tree that a transfer reads or changes. */
struct subtree {
	char *path;
	bool in_mount, changes;
};

struct transfer {
	struct list link; /* in the order of their start */
	uint64_t id;
	size_t refs;
	enum state state;
	enum stop stop;
	bool was_interrupted;
	bool began_commit; /* --atomic */
	uint64_t pass;	   /* what requests call the pass that runs */
	struct waitq changed;

	struct options options;
	uint64_t nr_pairs, sources_digest;
	bool directions[2]; /* in, out */
	char *shown[2];	    /* the first pair */
	struct subtree subtrees[MOST_SUBTREES + 4];
	size_t nr_subtrees;

	int64_t made_ns, started_ns, ended_ns;
	struct transfer_node {
		bool joined, lost;
		uint64_t mover, nr_reports; /* by which a call that comes again is known */
		uint32_t guide;
		uint32_t joiner; /* the node in this place of the trees of guides: see serve.c */
		uint64_t load, bytes;
	} * members;		/* by node */
	uint32_t nr_joiners[2]; /* that write through another node, and that do not */
	uint64_t total_load;
	int64_t bandwidth_free_ns;

	uint64_t counts[NR_COUNTS];
	uint64_t nr_warnings, nr_failed_outs;
	uint32_t warned_once;
	bool all_in_doubt; /* it is not known which files failed */
	json_t *notes;	   /* failures and warnings, up to a limit */
	size_t notes_bytes;
	json_t *told;	     /* hashes of those, each with the pass that told it */
	json_t *more_lost;   /* the sources of lost files, past that limit */
	json_t *unreachable; /* of this pass: see salvage.c */
	struct disconnected *disconnected;
	uint64_t committed_before; /* files that earlier passes copied, and that this one will find unchanged */
	uint32_t failed_out_nodes[MOST_LEADERS]; /* other nodes that keep failed stage-outs */
	size_t nr_failed_out_nodes;
	struct early_pass *early;
	bool superseded;       /* an early pass has been stopped for the stage-out at the end */
	bool has_early_in_way; /* see early_make_way() */
	bool unwatched;	       /* its stagectl has gone */
	json_t *plan;	       /* --dry-run's lines that stagectl has not fetched yet */
};

/* transfer.c */

/* Returns a draft, which the list of transfers holds. `spec` is borrowed. */
int transfer_new(json_t *spec, struct transfer **made, struct reason *why);
int transfer_add(struct transfer *transfer, const struct pair *pairs, size_t count);
/* Queues a draft, which then runs by itself. */
int transfer_start(struct transfer *transfer);
/* Queues one that the store has the pairs of. It runs after staging_begin(). NULL if either cannot be read. */
struct transfer *transfer_revive(uint64_t id, json_t *spec);
void transfer_drop_draft(struct transfer *transfer);
void transfer_stop(struct transfer *transfer, enum stop stop);
/* One that is still in memory, or NULL. To keep it across a wait, take a reference. */
struct transfer *transfer_find(uint64_t id);
void transfer_put(struct transfer *transfer);
/* It has been waited for, and need no longer be kept in memory for that. */
void transfer_release(struct transfer *transfer);
/* Ends the transfer in the state that its counts call for. */
void transfer_end(struct transfer *transfer);

/* describe.c */

/* A failure that is no one file's. */
void transfer_fail(struct transfer *transfer, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Likewise, told once however many passes there are. */
void transfer_warn(struct transfer *transfer, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* The object that `status` and --json show. */
json_t *transfer_describe(const struct transfer *transfer);
/* Sets that object's "state" and "line". */
void description_set_state(json_t *description, const char *state);

static inline bool transfer_ended(const struct transfer *transfer)
{
	return transfer->state >= STATE_DONE;
}

/* run.c: takes a transfer through its walk and its phases. */
void transfer_run(struct transfer *transfer);

/* leader.c */

void leader_init(void);
/* The nodes that may keep transfers, with `also` among them. Returns how many. */
size_t leaders_list(uint32_t also, uint32_t nodes[MOST_LEADERS]);
/* The node for a new transfer. */
uint32_t leader_choose(void);
/* Waits until no other node runs a transfer, or this one is stopped. turn_give() follows. */
void turn_take(struct transfer *transfer);
void turn_give(const struct transfer *transfer);
/* Marks the members that are lost, also in the options. The others have left all earlier passes. */
void roll_call(struct transfer *transfer);

/* salvage.c */

/* Saves what survives of the pass's unreachable subtrees. settle(arg) has all nodes report. */
void salvage_run(struct transfer *transfer, struct mover *mover, void (*settle)(void *arg), void *arg);
/* The type of what a path behind a lost directory leads to, or 0. */
uint32_t salvage_mode_of(struct transfer *transfer, struct mover *mover, const char *path);
void salvage_end(struct transfer *transfer);

/* resume.c */

/* Clears up after a daemon that was killed, and queues its transfers. */
void resume_init(void);
/* A transfer with these sources has left work half done. */
void resume_expect_repeat(uint64_t sources_digest);
/* Whether it is the first since then to have the sources of such a one. */
bool resume_is_repeated_by(const struct transfer *transfer);
/* For when the node that was asked may no longer see what stagectl saw: this one takes over, if it does. */
void recheck_view(struct options *options);

/* serve.c: what movers ask of the leader. */
void serve_init(void);
/* `note` is borrowed. */
void transfer_note(struct transfer *transfer, json_t *note);

/* history.c. Whatever reads returns 0, -ENOENT if there is no such row, or -EIO. */

/* A row of KEY_TRANSFER. The caller releases `json`, from which the other pointers are borrowed. */
struct transfer_record {
	json_t *json;
	json_t *description, *notes;
	json_t *spec; /* what a sweep needs of the options */
	const char *state;
	int64_t rules_digest;
	uint64_t sources_digest;
	bool ran_through, has_leftovers;
};

int history_next_id(uint64_t *id);
int history_put_json(enum key_kind kind, uint64_t id, const json_t *json);
/* Gives NULL if it fails. */
int history_get_json(enum key_kind kind, uint64_t id, json_t **json);
/* For a queued transfer this also stores its options, under KEY_SPEC, so that it can be resumed. */
int history_save(const struct transfer *transfer, enum state state, bool ran_through);
/* Gives an empty record if it fails. */
int history_load(uint64_t id, struct transfer_record *record);
void history_set_state(uint64_t id, const char *state);
void history_forget(uint64_t id);

/* Rows of KEY_PAIR or KEY_FAILED_OUT, numbered from `serial`. */
int history_put_pairs(enum key_kind kind, uint64_t id, uint64_t serial, const struct pair *pairs, size_t count);
/* The first row from `*serial` on. The caller frees it with pair_clear(). */
int history_next_pair(enum key_kind kind, uint64_t id, uint64_t *serial, struct pair *pair);
void pair_clear(struct pair *pair);
/* Finds the first transfer from `*id` on that has rows of a kind. */
int history_next_with(enum key_kind kind, uint64_t *id);
/* These leave rows that they cannot read or delete. */
void history_drop_rows(enum key_kind kind, uint64_t id);
void history_drop_row(enum key_kind kind, uint64_t id, uint64_t serial);

/* failed_outs.c: what failed stage-outs have left in the stores. */

/* Clears what a transfer that ran to its end has covered. Its own failures have rows of their own. */
void failed_outs_clear(const struct transfer *transfer);
/* True also if the records cannot be read. */
bool failed_outs_any(void);
void failed_outs_init(void);
/* Remembers a stage-out that could not even be recorded. */
void failed_outs_unrecorded(const char *why);
/* A number for a transfer's patterns, or 0 if it has none. */
int64_t rules_digest(const struct options *options);
/* What patterns see of `path`, which is a pair's source or lies below it. Borrowed from `path`. */
const char *path_for_patterns(const char *path, const char *source, bool into);
/* Cuts off the last name. Returns false at the root. */
bool path_go_up(char *path);

/* The paths that stage-outs led by this node have failed to save. The caller frees `paths`. */
struct failed_outs_set {
	struct source_key *paths;
	size_t count;
	bool unreadable; /* then every path counts as one of them */
};

struct failed_outs_set failed_outs_set(void);
bool failed_outs_set_has(const struct failed_outs_set *set, const char *path);

/* left_out.c */

/* For a stage-out that ran to its end, and whose patterns left something out. */
void left_out_record(const struct transfer *transfer);
/* Whether a stage-out of `source` has left out that file since it last changed. `cache` starts zeroed. */
bool left_out_of(struct table *cache, const char *source, const char *path, int64_t changed_ns);
void left_out_clear(struct table *cache);

/* unsaved.c: the links at these paths count as saved, since a stage-out was asked for what they lead to. */
void unsaved_pass_links(const json_t *paths);
/* Of the backing directory, with no name in it that the job has used. A listing would bring in all that lies below. */
bool dir_is_unvisited(uint64_t dir);

/* delete.c: --delete, once all has been copied. */
void delete_run(struct transfer *transfer, struct mover *mover);

/* early/pass.c; see early/early.h. */
void early_init(void);

/* commands.c */
void commands_init(void);

#endif
