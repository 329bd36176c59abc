/*
 * One pass of write-back. It collects the changes of all nodes, and makes the backing directory equal to the mount as
 * far as it safely can. It goes by state and not by history, so what came and went between two passes costs nothing.
 *
 *   dirty_collect.c   fetches the dirty entries and dirty inodes from their homes
 *   dirty_classify.c  decides what each calls for: a new name, a removal, or nothing
 *   commit_dirs.c     makes new directories and narrows rights first, and sets the attributes of all last
 *   commit_order.c    orders files, and renames of directories, by when they were closed or renamed
 *   temp_writes.c     meanwhile writes the files' content, side by side, to temporary files with hidden names
 *   commit_file.c     commits a file: gives it its real names and attributes
 *   in_place.c        or appends to the file that is there, or overwrites it
 *   logs.c            gives logs their names while they are open, and lets them grow there
 *   removals.c        removes, last of all, and only as far as the barrier allows
 *   audit.c           for `down` and `out`: checks that what was committed is still there
 *   owner_access.c    keeps a plain user's files readable there until the job ends
 *
 * The barrier is the time of the earliest close whose file is not committed. Whatever was removed on the mount after
 * that time stays in the backing directory, since that file may be its replacement.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_PASS_H
#define STAGEFS_STAGING_WRITEBACK_PASS_H

#include "staging/common/filter.h"
#include "staging/writeback/content.h"
#include "staging/writeback/oplog.h"
#include "staging/writeback/report.h"
#include "staging/writeback/scope.h"

/* After so long without a commit, a file that keeps changing has its writers held up. */
#define OVERDUE_NS (2 * NS_PER_S)

/* From better to worse. */
enum outcome {
	DONE,
	OPEN,	/* for writing */
	HELD,	/* waits for something else */
	AGAIN,	/* the next pass will know better */
	FAILED, /* with `err` */
};

struct item_status {
	enum outcome outcome;
	int err;
};

/* An inode that has changed, or that a change involves. Times are by the flusher's clock. */
struct dirty_inode {
	struct table_link by_ino;
	struct list link;
	uint64_t ino;
	struct change note; /* `seq` is 0 if there is none */
	struct inode_state state;
	struct list entries; /* for the names that it is to have there */
	struct item_status status;
	int64_t commit_ns;
	uint64_t collected_place;
	uint64_t version; /* the content that is to be committed */
	bool described, named, alive, in_scope, keeps_note;
	bool young; /* it was noted while the nodes were being asked */
	bool closed_young, was_in_flux;
	bool is_shown; /* it is an open log, and grows under its own name */
	/* It is closed again and again, and counts as closed until its temporary file has failed to catch up. */
	bool busy;

	/* Of a directory */
	char *name, *path; /* on the mount, from its root */
	size_t depth;
	bool excluded, emptied, touched, entered, searchable, checked, repaired;
	bool below_moved;	       /* one above it is such as excluded_may_uncover() picks */
	bool holds_moves, holds_files; /* something below it could not be committed */
	int64_t latest_below_ns;
};

/* A directory entry that has changed on the mount, and what it is to lead to in the backing directory. */
struct dirty_entry {
	struct table_link by_name;
	struct list link, of_target;
	struct dirty_inode *dir, *target; /* without a target, it is to be removed */
	uint64_t seq;			  /* of its note; 0 if it has none, and only stands for a name that is there */
	int64_t first_ns, time_ns;
	uint32_t node;		   /* that has its note */
	struct item_status status; /* of a removal, or if it is idle; else the target's counts */
	bool young, in_scope;
	bool in_shard;	/* while it is collected: its note did not tell its target */
	bool idle;	/* nothing is to be done for it */
	bool uncovered; /* `time_ns` is only when that was noticed */
	char name[];
};

/* How urgent write-back is just now, and how far it has got. */
struct pace {
	bool urgent;	   /* no file waits out its grace period */
	bool wants_room;   /* a writer waits, and nothing has become free since it began to */
	bool wants_sweep;  /* a writer has waited since open files last made room */
	bool express_asks; /* a flush of certain paths waits for the pass to end */
	bool started, stopped;
	uint64_t freeings, sweeps;
	struct waitq changed; /* any of these has, or a write has ended */
	uint64_t written_bytes, written_files;
};

extern struct pace pace;

struct flush_pass {
	/* Set by the flusher */
	const struct filter *filter;
	struct scope scope;   /* an express pass deals with these paths alone */
	struct scope claimed; /* by a stage-out, which wants them audited */
	bool audits;	      /* all that the job has written */
	bool flushing, temps_due, tidying;
	bool discards;	/* it is tidying although not everything has been written back */
	bool impatient; /* a file that changes while it is written counts as open */
	/* Files are committed as collected, even if removed since: else busy writers could outrun every pass. */
	bool pinned;
	int64_t patient_until_ns;

	struct table inodes_by_ino, entries_by_name;
	struct list inodes, entries;
	struct dirty_inode *last_described; /* and so are all before it */
	char *admitted_dir;		    /* the latest that was found not to be excluded, with all above it */
	struct dirty_inode **vanished;	    /* closed, and removed before they were committed: the latest first */
	size_t nr_vanished, nr_chained;
	int64_t collected_ns, barrier_ns, slack_ns;
	int64_t lasting_barrier_ns; /* as far as failures and open files alone put it */

	/* Results */
	struct message_list general_errors; /* that concern everything: a lost node, say */
	int64_t logs_due_ns;		    /* when open files are to be looked at again; or 0 */
	bool failed, again, has_open, interrupted;
	bool transient_failure; /* something has failed for a cause that may go away by itself */
	bool outrun;		/* a removal was held only because the mount kept changing */
	bool widened;		/* it has made more notes */
	bool in_vain;		/* a whole temporary file was missing at its commit, which may repeat for ever */
};

/* Notes that one node is to drop. */
struct ack_list {
	struct change_ack *acks;
	size_t count;
};

/* pass.c */
void ack_list_add(struct ack_list *acks, uint64_t id, uint64_t hash, uint64_t seq);
/* Takes over a list for each node. */
void ack_lists_deliver(struct ack_list *ack_lists);
void pass_run(struct flush_pass *pass);
void pass_free(struct flush_pass *pass);
/* Made if need be. */
struct dirty_inode *pass_get_inode(struct flush_pass *pass, uint64_t ino);
struct dirty_entry *pass_find_entry(const struct flush_pass *pass, uint64_t dir, uint64_t hash);
void pass_set_status(struct flush_pass *pass, struct item_status *status, enum outcome outcome, int err);
/* A failure that belongs to no name or inode. */
void pass_error(struct flush_pass *pass, const char *what, const char *path, int err);
struct item_status dirty_entry_status(const struct dirty_entry *entry);
/* On the mount, from its root. The caller frees it. */
char *dirty_entry_path(const struct dirty_entry *entry);
/* Notes that the dirty inode's content has not been committed. */
void pass_lower_barrier(struct flush_pass *pass, const struct dirty_inode *inode);
bool pass_may_destroy(struct flush_pass *pass, int64_t time_ns);
/* Whether it should end as soon as it can. */
bool pass_should_end(struct flush_pass *pass);
/* Waits until `pace` changes, or the deadline. Returns false if the pass should end. */
bool pass_wait(struct flush_pass *pass, int64_t deadline_ns);
void pace_note_freeing(void);
/* For each step of a long computation, outside any change of the database: lets other fibers run now and then. */
void pass_yield(void);
/* As qsort(), but other fibers run meanwhile, so `order` may read nothing but the pass's own data. */
void pass_sort(void *items, size_t count, size_t size, int (*order)(const void *a, const void *b));
/* The dirty inodes that `chosen` picks, in an array that the caller frees. */
struct dirty_inode **pass_pick(struct flush_pass *pass, bool (*chosen)(const struct dirty_inode *inode),
			       int (*order)(const void *a, const void *b), size_t *count);

enum walk_step {
	WALK_INTO, /* if it is a directory */
	WALK_PAST,
	WALK_STOP,
};

/* Visits the backing index's names below `top`. Returns whether it was stopped. May wait. */
bool pass_walk(uint64_t top, enum walk_step (*visit)(void *arg, const struct backing_dentry *name), void *arg);

static inline struct dirty_inode *dirty_inode_at(const void *slot)
{
	return *(struct dirty_inode *const *)slot;
}

static inline bool dirty_inode_is_gone(const struct dirty_inode *inode)
{
	return inode->state.err == -ESTALE;
}

static inline bool dirty_inode_was_moved(const struct dirty_inode *inode)
{
	return inode->note.moved || (inode->note.place && inode->note.place != inode->state.place);
}

static inline int64_t dirty_inode_removed_ns(const struct dirty_inode *inode)
{
	return inode->note.removed_ns ? inode->note.removed_ns : inode->note.last_ns;
}

#define inode_for_each_entry(each, inode) list_for_each(each, &(inode)->entries, struct dirty_entry, of_target)
/* Both may wait. They also reach what the body adds. */
#define pass_for_each_inode(each, pass) pass_for_each(each, &(pass)->inodes, struct dirty_inode)
#define pass_for_each_entry(each, pass) pass_for_each(each, &(pass)->entries, struct dirty_entry)
#define pass_for_each(each, head, type)                            \
	for (type * (each) = list_first(head, type, link); (each); \
	     pass_yield(), (each) = list_next(head, each, type, link))

/* dirty_collect.c and dirty_classify.c */
void dirty_collect(struct flush_pass *pass);
/* Renews their state. */
void dirty_describe(struct dirty_inode **inodes, size_t count);
void dirty_describe_new(struct flush_pass *pass);
struct dirty_entry *dirty_add_entry(struct flush_pass *pass, uint64_t dir, const char *name);
void dirty_classify(struct flush_pass *pass);
/* Whether the name's path in the backing directory is excluded, so that it is not to be touched. */
bool dirty_name_is_excluded(struct flush_pass *pass, const struct backing_dentry *name);

/* excluded.c */
int excluded_init(char *const *excludes, size_t count);
/* Whether names below the directory may have ceased to be excluded. */
bool excluded_may_uncover(const struct dirty_inode *dir);
/* Returns whether it has added notes. */
bool excluded_renote(struct flush_pass *pass);
/* At the job's end: gives a name to what is hidden, if it was there before the job and is still on the mount. */
void excluded_keep_found(struct flush_pass *pass);

/* commit_dirs.c */
/* Gives those that are there a new group or a narrower mode, which what is made in them goes by. */
void dirs_restrict(struct flush_pass *pass);
void dirs_make(struct flush_pass *pass);
bool dirs_needs_move(const struct dirty_inode *dir);
/* Returns false if it must wait for another's move. */
bool dirs_move(struct flush_pass *pass, struct dirty_inode *dir);
/* Before a change in the directory: makes it writable until the pass's end. May run queued operations. */
void dirs_enter(struct flush_pass *pass, uint64_t dir);
/* Steps through those whose attributes are still to be set again. `*dir` is 0 at first. */
bool dirs_next_touched(uint64_t *dir);
/* Makes again what someone else has removed. */
void dirs_repair(struct flush_pass *pass);
void dirs_set_attrs(struct flush_pass *pass);

/* commit_order.c */
void commit_in_order(struct flush_pass *pass);
bool commit_is_held(const struct flush_pass *pass, const struct dirty_inode *file);
/* Records why the inode is not committed in this pass, and holds up what must not go ahead of it. */
void commit_missed(struct flush_pass *pass, struct dirty_inode *inode, enum outcome outcome, int err);

/* temp_writes.c */
struct temp_write;

/* Starts to write their temporary files. Returns NULL if that is refused, and then has judged them. */
struct temp_write *write_start(struct flush_pass *pass, struct dirty_inode **files, size_t count);
/* Returns false if the pass should end first. */
bool write_await(struct flush_pass *pass, struct temp_write *write);
const struct temp_file *write_result(const struct temp_write *write, size_t i);
void write_put(struct temp_write *write);
bool writes_include(uint64_t ino);
bool writes_await_file(struct flush_pass *pass, uint64_t ino);
bool writes_await_below(struct flush_pass *pass, uint64_t dir);
/* The file whose temporary file has been under way the longest, for the caller to free; or NULL. */
char *writes_busy_path(void);
/* Adds a line for each temporary file that has been under way for long. */
void writes_list_slow(struct message_list *lines);
/* Brings the temporary files of open files up to date, where that is due. */
void writes_for_open_files(struct flush_pass *pass);
/* Makes an empty, private temporary file for the revision's inode and number. Sets its flags and stamp, and `name`. */
int hidden_file_make(struct flush_pass *pass, uint64_t dir, struct revision *revision, struct backing_dentry *name);
/* A change of its own. */
int hidden_file_record(const struct revision *revision, const struct backing_dentry *name);

/* commit_file.c */
/* For writing. One that is resting, and is to get new names only, counts as closed. */
bool file_is_open(const struct dirty_inode *file);
/* Whether it is open, and may differ from its latest revision. */
bool file_is_in_flux(const struct dirty_inode *file);
/* Whether it has been changed and closed several times, and lately, without being committed. */
bool file_is_reopened(const struct flush_pass *pass, const struct dirty_inode *file);
/* Whether it is to be `busy`. */
bool file_is_overdue(const struct flush_pass *pass, const struct dirty_inode *file);
/* The first of its names that needs a new revision; or NULL. */
struct dirty_entry *file_needs_temp(struct flush_pass *pass, const struct dirty_inode *file);
void commit_file(struct flush_pass *pass, struct dirty_inode *file);
/* Once their names are done. */
void commit_files_finish(struct flush_pass *pass, struct dirty_inode **files, size_t count);
/* Whether the job has made it with another group than its directory would now give it, as before a chmod g+s. */
bool attrs_defy_dir(const struct dirty_inode *inode);
/* As applied_of(), for something that is about to be made there. */
struct applied_attrs attrs_for_new(const struct dirty_inode *inode, uint64_t xattr_sum);
/* For a name that may find no original left to take after: without its ACL, the mode would open it to its group. */
int attrs_add_acls(struct queued_op *queued);
/* Queues whatever makes the revision's attributes the dirty inode's. */
void attrs_follow(struct flush_pass *pass, struct dirty_inode *inode, const struct backing_dentry *name);

/* in_place.c. Before a pass: finds out what became of the blocks that were cut short. */
void in_place_recover(void);

/* logs.c and log_backups.c */
struct outside_file;

void logs_run(struct flush_pass *pass);
/* Before the file at `name` is overwritten in place. It does nothing if we may not read it. */
int backup_by_copy(struct flush_pass *pass, const struct backing_dentry *name, const struct outside_file *file);
void log_backups_settle(struct flush_pass *pass);

/* audit.c */
void audit_run(struct flush_pass *pass);

/* owner_access.c */
/* Before a temporary file that may need the file's latest revision. May run queued operations. */
void modes_lend(uint64_t ino);
bool modes_are_lent(void);
/* When nothing will be read any more. */
void modes_take_back(struct flush_pass *pass);

/* removals.c */
/* Readies the name for `incoming`: hides what has it now, unless that can be replaced and is not needed. */
struct item_status removals_displace(struct flush_pass *pass, const struct dirty_entry *entry,
				     const struct dirty_inode *incoming);
void removals_run(struct flush_pass *pass);
/* Removes the hidden files that never had a name. */
void removals_drop_temps(struct flush_pass *pass);

#endif
