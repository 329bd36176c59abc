/*
 * One round of write-back. It takes the changes of all nodes, and makes the backing directory equal to the mount as
 * far as it safely can. It goes by state and not by history, so what came and went between two rounds costs nothing.
 *
 *   survey.c    what is wished for: each changed name, and the inodes that matter
 *   dirs.c      new directories and narrower rights first, and the attributes of all last
 *   turns.c     files and moves of directories, one after another in the order of their closing or renaming
 *   writes.c    their content meanwhile, side by side, under hidden names
 *   files.c     a file's turn: its names and attributes
 *   removals.c  last of all, and only as far as the barrier lets them
 *   audit.c     for `down` and `out`: whether what has landed is still there
 *   modes.c     keeps a plain user's files readable there until the job ends
 *
 * The barrier is the time of the earliest close whose file has not landed. Nothing removed after it is destroyed.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_ROUND_H
#define STAGEFS_STAGING_WRITEBACK_ROUND_H

#include "staging/common/filter.h"
#include "staging/writeback/acts.h"
#include "staging/writeback/content.h"
#include "staging/writeback/news.h"
#include "staging/writeback/scope.h"

/* What keeps changing for so long without landing is made to. */
#define OVERDUE_NS (2 * NS_PER_S)

/* From better to worse. */
enum outcome {
	DONE,
	OPEN,	/* for writing */
	HELD,	/* waits for something else */
	AGAIN,	/* the next round will know better */
	FAILED, /* with `err` */
};

struct verdict {
	enum outcome outcome;
	int err;
};

/* An inode that the round has to do with. Times are the keeper's. */
struct subject {
	struct table_link by_ino;
	struct list link;
	uint64_t ino;
	struct change note; /* `seq` is 0 if there is none */
	struct facts facts;
	struct list wishes; /* for the names that it is to have there */
	struct verdict verdict;
	int64_t turn_ns;
	uint64_t surveyed_place;
	uint64_t version; /* the content that is to land */
	bool described, named, alive, in_scope, keeps_note;
	bool young; /* it was noted while the nodes were being asked */
	bool closed_young, was_in_flux;
	bool busy; /* it is closed again and again, and counts as closed until its draft has failed to catch up */

	/* Of a directory */
	char *name, *path; /* on the mount, from its root */
	size_t depth;
	bool excluded, doomed, disturbed, entered, searchable, checked, repaired;
	bool below_moved;	       /* one above it is such as excluded_may_uncover() picks */
	bool holds_moves, holds_files; /* something below it has missed its turn */
	int64_t latest_below_ns;
};

/* What a name is to be. */
struct wish {
	struct table_link by_name;
	struct list link, of_target;
	struct subject *dir, *target; /* without a target, it is to be removed */
	uint64_t seq;		      /* of its note; 0 if it has none, and only stands for a name that is there */
	int64_t first_ns, time_ns;
	struct verdict verdict; /* of a removal, or if it is idle; else the target's counts */
	bool young, in_scope;
	bool idle;	/* nothing is to be done for it */
	bool uncovered; /* `time_ns` is only when that was noticed */
	char name[];
};

/* What the keeper's callers want just now. */
struct pace {
	bool urgent;	   /* no file gets its grace */
	bool wants_room;   /* a writer waits, and nothing has become free since it began to */
	bool wants_sweep;  /* a writer has waited since open files last made room */
	bool express_asks; /* a flush of certain paths waits for the round to end */
	bool stopped;
	uint64_t freeings, sweeps;
	struct waitq changed; /* any of these has, or a write has ended */
	uint64_t written_bytes, written_files;
};

extern struct pace pace;

struct round {
	/* Orders */
	const struct filter *filter;
	struct scope scope;   /* an express round deals with these paths alone */
	struct scope claimed; /* by a stage-out, which wants them audited */
	bool audits;	      /* all that the job has written */
	bool flushing, drafts_due, tidying;
	bool discards;	/* it is tidying although not everything has been written back */
	bool impatient; /* a file that changes while it is written counts as open */
	/* Files land as the survey found them, even if they were removed since: else busy writers could outrun us. */
	bool pinned;
	int64_t patient_until_ns;

	struct table subjects_by_ino, wishes_by_name;
	struct list subjects, wishes;
	struct subject *last_described; /* and so are all before it */
	char *admitted_dir;		/* the latest that was found not to be excluded, with all above it */
	struct subject **vanished;	/* closed, and removed before they landed: the latest first */
	size_t nr_vanished, nr_chained;
	int64_t surveyed_ns, barrier_ns, slack_ns;
	int64_t lasting_barrier_ns; /* as far as failures and open files alone put it */

	/* Results */
	struct lines troubles; /* that concern everything: a lost node, say */
	bool failed, again, has_open, interrupted;
	bool may_mend; /* something has failed for a cause that may pass by itself */
	bool outrun;   /* a removal was held only because the mount kept changing */
	bool widened;  /* it has made more notes */
	bool in_vain;  /* a whole draft was not there when its turn came, which may repeat for ever */
};

/* round.c */
void round_run(struct round *round);
void round_free(struct round *round);
/* Made if need be. */
struct subject *round_subject(struct round *round, uint64_t ino);
struct wish *round_wish(const struct round *round, uint64_t dir, uint64_t hash);
void round_judge(struct round *round, struct verdict *verdict, enum outcome outcome, int err);
/* A failure that belongs to no name or inode. */
void round_trouble(struct round *round, const char *what, const char *path, int err);
struct verdict wish_verdict(const struct wish *wish);
/* On the mount, from its root. The caller frees it. */
char *wish_path(const struct wish *wish);
/* Notes that the subject's content has not landed. */
void round_lower_barrier(struct round *round, const struct subject *subject);
bool round_may_destroy(struct round *round, int64_t time_ns);
/* Whether it should end as soon as it can. */
bool round_yields(struct round *round);
/* Waits for a change of pace, or the deadline. Returns false if the round yields. */
bool round_wait(struct round *round, int64_t deadline_ns);
void pace_note_freeing(void);
/* For each step of a long computation, outside any change of the database: lets other fibers run now and then. */
void round_share_loop(void);
/* As qsort(), but other fibers run meanwhile, so `order` may read nothing but the round's own data. */
void round_sort(void *items, size_t count, size_t size, int (*order)(const void *a, const void *b));
/* The subjects that `chosen` picks, in an array that the caller frees. */
struct subject **round_pick(struct round *round, bool (*chosen)(const struct subject *subject),
			    int (*order)(const void *a, const void *b), size_t *count);

enum walk_step {
	WALK_INTO, /* if it is a directory */
	WALK_PAST,
	WALK_STOP,
};

/* Visits the shadow tree's names below `top`. Returns whether it was stopped. May wait. */
bool round_walk(uint64_t top, enum walk_step (*visit)(void *arg, const struct shadow *name), void *arg);

static inline struct subject *subject_at(const void *slot)
{
	return *(struct subject *const *)slot;
}

static inline bool subject_is_gone(const struct subject *subject)
{
	return subject->facts.err == -ESTALE;
}

static inline bool subject_was_moved(const struct subject *subject)
{
	return subject->note.moved || (subject->note.place && subject->note.place != subject->facts.place);
}

static inline int64_t subject_removed_ns(const struct subject *subject)
{
	return subject->note.removed_ns ? subject->note.removed_ns : subject->note.last_ns;
}

#define subject_for_each_wish(each, subject) list_for_each(each, &(subject)->wishes, struct wish, of_target)
/* Both may wait. They also reach what the body adds. */
#define round_for_each_subject(each, round) round_for_each(each, &(round)->subjects, struct subject)
#define round_for_each_wish(each, round) round_for_each(each, &(round)->wishes, struct wish)
#define round_for_each(each, head, type)                           \
	for (type * (each) = list_first(head, type, link); (each); \
	     round_share_loop(), (each) = list_next(head, each, type, link))

/* survey.c and survey_judge.c */
void survey_take(struct round *round);
/* Renews their facts. */
void survey_describe(struct subject **subjects, size_t count);
void survey_describe_new(struct round *round);
struct wish *survey_add_wish(struct round *round, uint64_t dir, const char *name);
void survey_judge(struct round *round);
/* Whether the name's path in the backing directory is excluded, so that it is not to be touched. */
bool survey_spares(struct round *round, const struct shadow *name);

/* excluded.c */
int excluded_init(char *const *excludes, size_t count);
/* Whether names below the directory may have ceased to be excluded. */
bool excluded_may_uncover(const struct subject *dir);
/* Returns whether it has added notes. */
bool excluded_renote(struct round *round);
/* At the job's end: gives a name to what is hidden, if it was there before the job and is still on the mount. */
void excluded_keep_found(struct round *round);

/* dirs.c */
/* Gives those that are there a new group or a narrower mode, which what is made in them goes by. */
void dirs_restrict(struct round *round);
void dirs_make(struct round *round);
bool dirs_needs_move(const struct subject *dir);
/* Returns false if it must wait for another's move. */
bool dirs_move(struct round *round, struct subject *dir);
/* Before a change in the directory: makes it writable until the round's end. May do acts. */
void dirs_enter(struct round *round, uint64_t dir);
/* Steps through those whose attributes are still to be set again. `*dir` is 0 at first. */
bool dirs_next_disturbed(uint64_t *dir);
/* Makes again what someone else has removed. */
void dirs_repair(struct round *round);
void dirs_set_attrs(struct round *round);

/* turns.c */
void turns_run(struct round *round);
bool turn_is_held(const struct round *round, const struct subject *file);
/* Gives a verdict other than DONE, and holds up what must not go ahead of it. */
void turn_missed(struct round *round, struct subject *subject, enum outcome outcome, int err);

/* writes.c */
struct write;

/* Starts to write their drafts. Returns NULL if that is refused, and then has judged them. */
struct write *write_start(struct round *round, struct subject **files, size_t count);
/* Returns false if the round yields first. */
bool write_await(struct round *round, struct write *write);
const struct draft *write_result(const struct write *write, size_t i);
void write_put(struct write *write);
bool writes_include(uint64_t ino);
bool writes_await_file(struct round *round, uint64_t ino);
bool writes_await_below(struct round *round, uint64_t dir);
/* The file whose draft has been under way the longest, for the caller to free; or NULL. */
char *writes_busy_path(void);
/* Adds a line for each draft that has been under way for long. */
void writes_list_slow(struct lines *lines);
/* Brings the drafts of open files up to date, where that is due. */
void writes_for_open_files(struct round *round);

/* files.c */
/* For writing. One that is resting, and is to get new names only, counts as closed. */
bool file_is_open(const struct subject *file);
/* Whether it is open, and may differ from its latest edition. */
bool file_is_in_flux(const struct subject *file);
/* Whether it has been changed and closed several times, and lately, without landing. */
bool file_is_reopened(const struct round *round, const struct subject *file);
/* Whether it is to be `busy`. */
bool file_is_overdue(const struct round *round, const struct subject *file);
/* The first of its names that takes a new edition; or NULL. */
struct wish *file_needs_draft(struct round *round, const struct subject *file);
void file_place(struct round *round, struct subject *file);
/* Once their names are done. */
void files_conclude(struct round *round, struct subject **files, size_t count);
/* Queues whatever makes the edition's attributes the subject's. */
void attrs_follow(struct round *round, struct subject *subject, const struct shadow *name);

/* audit.c */
void audit_run(struct round *round);

/* modes.c */
/* Before a draft that may need the file's latest edition. May do acts. */
void modes_lend(uint64_t ino);
bool modes_are_lent(void);
/* When nothing will be read any more. */
void modes_take_back(struct round *round);

/* removals.c */
/* Readies the name for `incoming`: hides what has it now, unless that can be replaced and is not needed. */
struct verdict removals_displace(struct round *round, const struct wish *wish, const struct subject *incoming);
void removals_run(struct round *round);
/* Removes the hidden files that never had a name. */
void removals_drop_drafts(struct round *round);

#endif
