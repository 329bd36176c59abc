/* What the files behind early.h share. All times are realtime_ns(). */
#ifndef STAGEFS_STAGING_TRANSFER_EARLY_PASS_H
#define STAGEFS_STAGING_TRANSFER_EARLY_PASS_H

#include "staging/transfer/early/ledger.h"
#include "staging/transfer/scan.h"

/* What looks more like a slow checkpoint than like a log is waited for so many times as long. */
#define LONG_PATIENCE 12

enum early_state {
	FILE_OPEN, /* or torn, or changed since the pass began */
	FILE_HELD, /* for the sake of another */
	FILE_CHOSEN,
	FILE_CHANGED, /* before it was copied */
	FILE_FAILED,
	FILE_GONE,
	FILE_ARRIVED,
};

/* A source whose target is not known to be current. */
struct early_file {
	const struct scan_dir *dir;
	char *name[2];
	uint64_t ino, version, size, shape, target_hash;
	int64_t ctime_ns, mtime_ns, born_ns;
	int64_t time_ns;    /* its place in the order: its last change, or a later rename above it */
	int64_t waiting_ns; /* since when it has been held back, or rewritten, whatever its version; or 0 */
	enum early_state state;
	bool is_link;
	bool is_abandoned;    /* torn, and no longer open */
	bool has_closed_peer; /* another of its shape is ready to leave */
	bool is_rewrite;      /* the target has an earlier version of it, or of another file at its path */
	struct item *copy;    /* as it was handed in, up to the names; or NULL */
};

/* Of the files in and below a directory. Only the count has those that are at the target already. */
struct activity {
	int64_t latest_ns, last_born_ns;
	int64_t first_open_ns; /* the earliest birth of an open one, or INT64_MAX */
	bool has_large_open;   /* that is not just the next of a series */
	size_t nr_files;
};

struct early_dir {
	int64_t barrier_ns; /* files in it wait from this time on, since one in or below it has not arrived */
	struct activity below;
	const struct scan_dir *fuller; /* a directory like it that has more files; or NULL */
	bool looks_whole;	       /* it has no fewer than one like it that was done before it was made */
	bool has_rewrite;
	size_t nr_chosen; /* below it too */
	bool is_filling;  /* none of its files may leave */
	/* Once it is ready for files */
	struct batch *here;		 /* its item is the directory itself */
	const struct scan_dir *new_root; /* the highest new directory that it is in, which has a temporary name */
	bool is_named;			 /* of such a one: it has got its own */
};

struct early_pass {
	struct transfer *transfer;
	struct mover *mover;
	struct tree_walk *walk;
	bool is_closed; /* it takes no more copies */
	struct ledger ledger;
	struct scan scan;
	struct early_dir *dirs; /* as in the scan */
	int64_t barrier_ns;	/* for files that are pairs of their own */
	struct early_file *files;
	size_t nr_files;
	int64_t begun_ns, patience_ns;
	int64_t newest_ns; /* the latest birth of a file that has its early copy */
};

static inline struct early_dir *pass_dir(const struct early_pass *pass, const struct scan_dir *dir)
{
	return &pass->dirs[dir->index];
}

#define files_for_each(each, pass) \
	for (struct early_file * (each) = (pass)->files; (each) && (each) < (pass)->files + (pass)->nr_files; (each)++)

/* choose.c */

/* Fills in the pass, and holds back what has to wait. Files of one shape then lie together. */
int choose_files(struct early_pass *pass);
/* After the copying: holds back what must not arrive without the files that were missed. */
void choose_again(struct early_pass *pass);
/* Marks a file that has not arrived, so that later ones wait. */
void raise_barrier(struct early_pass *pass, const struct early_file *file);
bool is_behind_barrier(const struct early_pass *pass, const struct early_file *file);
/* Adds the early copies that have outlived their files, and are no longer needed. */
void choose_stale(struct early_pass *pass, struct entry_list *stale);
/* At the end of the pass. Returns how many files another pass might soon be able to deal with. */
uint64_t remember_waiting(struct early_pass *pass);

/* filling.c: sets `is_filling`. */
void find_filling_dirs(struct early_pass *pass);

/* settle.c: removes early copies, and puts back what they had set aside. Sorts the list. */
void take_back(struct mover *mover, struct entry_list *list);

#endif
