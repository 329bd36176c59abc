/*
 * What home knows of a regular file while it is in use: who has it open, who writes, and who holds the pin.
 *
 * The mutex orders all that changes a file's chunk map, size or set of writers. Its holder may call owners and recall
 * attributes, but never waits for a kernel to drop pages, since that waits for reads, and reads need the mutex.
 */
#ifndef STAGEFS_META_FILE_H
#define STAGEFS_META_FILE_H

#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/meta/inode.h"

struct opener {
	uint32_t node;
	bool writable;			 /* it has the file open for writing */
	bool writes;			 /* and has written, or may write unseen: it is a writer */
	bool caches;			 /* its kernel may hold pages of the file */
	bool by_kernel, reports_growth;	 /* see growth.h */
	uint64_t truncated_to;		 /* the size that its kernel has been told after a truncation */
	uint64_t ahead_first, ahead_end; /* chunks that it claimed before it needed them */
	uint64_t nr_chunks;		 /* that it has got, without those, until the file has `shares` */
};

/* See growth.h. */
struct kernel_sizes {
	struct mutex mutex; /* one round of calls at a time */
	uint32_t generation;
	uint32_t source; /* the node whose kernel knows `wanted` already */
	uint64_t wanted, told;
	bool shrunk; /* and kernels have yet to hear of it */
};

/* What owners have said of a file with writers: see layout/size.c. */
struct lengths {
	uint32_t generation, flags; /* of the inode, before they were asked */
	uint64_t size;
	int64_t more_used_bytes;
	int64_t pin_written_ns;
};

/* Whose call may have more to append. */
struct append_turn {
	bool held;
	uint32_t node;
	uint64_t call;
};

/* A load from the backing directory that is under way: see layout/load.h. It holds a reference to its file, so an
 * orphan outlasts it. */
struct load {
	struct list link; /* in file->loads */
	struct file *file;
	uint64_t ticket, first, end;
	uint32_t node, disk;
	struct timer check;
	struct waitq ended;
};

struct file {
	struct table_link by_ino;
	uint64_t ino;
	unsigned int refs;
	struct mutex mutex;
	struct opener *openers;
	uint32_t *places; /* once they are many: by node, its index among them plus 1 */
	uint32_t nr_openers, nr_writable, nr_writers, nr_caching;
	/* Once chunks have been dealt out (layout/deal.h): how many each node of the job has got, and who was last. */
	uint64_t *shares;
	uint32_t last_dealt;
	uint64_t times_watched; /* how often a node has said that it caches pages */
	/* While there is a pin, every chunk is at its volume, whose object is as long as the file. */
	enum pin pin;
	uint32_t pin_volume;
	int64_t pin_written_ns;	  /* the object's modification time when home last looked */
	bool was_pinned;	  /* for writing: then INODE_UNSEEN is of this run, and the writes have been noted */
	struct list loads;	  /* see load.h */
	bool was_read;		  /* some of its data may have reached those who have it open */
	uint64_t resting_version; /* that it was closed with, if it has had no writer since it was opened again; else 0
				   */
	/* Since the first of those who have it open for writing opened it: see file_is_torn(). */
	bool began_whole;	/* it was whole then, or has been emptied since */
	bool appends_only;	/* each of them has opened it with O_APPEND */
	bool in_order;		/* none of them has torn it */
	uint64_t written_bytes; /* by those who have closed it */
	struct group_commit syncs, stats, length_rounds;
	struct lengths lengths; /* of the latest round */
	int64_t used_bytes;	/* what size_count_used() gave the latest stat */
	uint64_t synced_names;	/* a hash of its names when the path to it was last flushed */
	struct kernel_sizes sizes;
	struct append_turn append;
	struct mutex appends; /* the queue for that turn */
};

/* How far `stagectl run` has got with stopping its command. A program may close what it has only half written. */
extern enum command_state {
	COMMAND_RUNS,
	COMMAND_STOPS,
	COMMAND_ENDED_WELL,
} command_state;
/* When it was last started again, or 0. However it ends then, that says nothing for what it had closed before. */
extern int64_t command_restarted_ns;

/* The state of `ino`, made if need be. The caller puts it. */
struct file *file_get(uint64_t ino);
void file_put(struct file *file);
/* NULL if the file is not in use. Borrowed until the next wait. */
struct file *file_find(uint64_t ino);
/* The files in use, in an array that the caller frees. */
uint64_t *file_list_all(size_t *count);

/* Both are borrowed until the next wait. */
struct opener *file_opener(struct file *file, uint32_t node);
struct opener *file_add_opener(struct file *file, uint32_t node);
void file_remove_opener(struct file *file, uint32_t node);

/* How many nodes have the file open for writing. */
uint32_t file_count_writable(uint64_t ino);
/* Whether it is open for writing, but still exactly as it was when nobody last had it so, and not empty. */
bool file_is_resting(const struct inode *inode);
/*
 * Whether its content may be only a part of what was meant: it is being changed, or a writer failed. INODE_TORN is
 * stored with the first change, so it outlasts a daemon's death. It is cleared when the last writer closes the file,
 * if all closed it in good order, and it was whole when they began or they have emptied it or written all of it.
 */
bool file_is_torn(const struct inode *inode);
/* Whether that is so because its writers were being stopped, and have not been heard to end well. */
bool file_was_stopped(const struct inode *inode);
/* Whether the answer hangs on `command_state`, which changes with no recall. */
bool file_awaits_command(const struct inode *inode);
/* Whether the last writer is closing it just now, and leaves it whole. */
bool file_ends_whole(const struct file *file);
/* The nodes that may write, or else those that cache pages, in an array that the caller frees. */
uint32_t *file_list_nodes(const struct file *file, bool writable, size_t *count);

void file_end_load(struct load *load);
/* What the file's loads are reading is out of date: none of them will count. */
void file_void_loads(struct file *file);
/* The first chunk from `first` on that is being loaded, or FILE_MAX_CHUNKS. */
uint64_t file_next_loading(const struct file *file, uint64_t first);

#endif
