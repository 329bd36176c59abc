/* What this node knows of the files that it has open. For the client's own files, and the mount. */
#ifndef STAGEFS_CLIENT_OPEN_FILE_H
#define STAGEFS_CLIENT_OPEN_FILE_H

#include "fs/base/table.h"
#include "fs/client/crowd.h"
#include "fs/client/kernel.h"
#include "fs/client/map.h"
#include "fs/client/stride.h"
#include "fs/client/twins.h"
#include "fs/loop/expiry.h"

/* See growth.h. */
struct growth {
	/* Lower bounds, which a new generation voids. */
	uint32_t generation;
	uint64_t least;	       /* of the file's size */
	uint64_t raised;       /* of our kernel's */
	uint64_t reported;     /* of all other kernels' */
	uint64_t append_floor; /* of the offset that our kernel gives its next append */
	/* Growth is reported while the two counts differ. */
	uint64_t times_shared, times_unshared;
	unsigned int nr_kernel_handles;
	bool inflated; /* granted writes extend the file without a note */
	bool was_deflated;
	unsigned int notes_awaited; /* before it may be inflated again */
};

/* The node's latest appending call on a file. */
struct append_call {
	uint64_t id;
	pid_t thread;
	int64_t nr_earlier_calls; /* the thread's finished writes, or -1 */
	uint64_t bytes, next_offset;
	bool busy, may_go_on;
	int64_t give_way_ns; /* once another node waits */
};

/* See backing_readahead.h. Zeroed, it is ready for use. */
struct backing_readahead {
	uint64_t next_offset;
	uint64_t run_first, end; /* chunks: where the unbroken run of reads began, and how far loads were started */
};

/* What this node holds at the homes of another node: see session.h. */
struct session {
	uint32_t home;
	struct list files;
	int64_t until_ns; /* of the lease; 0 once it has lapsed */
	bool in_doubt;	  /* home's record may differ from ours */
	bool died_in_lease;
	uint64_t serial;     /* of the last request that went through relays */
	bool is_one_of_many; /* so it is renewed through relays */
	unsigned int nr_calls;
	struct waitq idle;
	struct group_commit renewals;
	struct timer timer;
	bool renewing;
};

/* See leased_open.h. */
struct leased_open {
	int64_t until_ns; /* of the lease; 0 unless the open relies on one */
	bool is_listed;	  /* by a restore of the session, so home may know of it after all */
	struct expiry_link age;
	struct mutex reporting;
	struct timer renewal, overdue;
	int report_err;
};

/* How many reads are still to go the ordinary way, and how many that were after the last refusal. */
struct spread_pause {
	uint32_t left, last;
};

/* See spread.h. */
struct spread {
	struct mutex trial;
	struct spread_pause pause;
	uint64_t refused_offset;
	uint64_t presumed_first, presumed_end; /* chunks */
	bool has_asked_map, has_read, lies_evenly;
};

#define NO_PADDING UINT64_MAX

/* See fs/fuse/padding.h. */
struct padding {
	uint64_t first, first_since_drop; /* offsets */
	struct mutex dropping, looking;
};

/* An object that the preload library has grants on. */
struct granted {
	struct lent *lent;
	bool written;
	int64_t seen_ns; /* the store file's modification time when we last looked */
};

struct grants {
	unsigned int nr_handles;
	struct granted disks[JOB_MAX_DISKS];
};

/* See secure.h. */
struct unsecured {
	uint32_t *volumes;
	size_t count;
	uint64_t nr_restarts; /* of other nodes, before the first of those writes */
	struct group_commit rounds;
};

struct open_file {
	struct table_link by_ino;
	uint64_t ino;
	unsigned int refs;
	struct mutex mutex; /* orders this node's opens, closes and claims, so that home sees them as we do */
	unsigned int nr_handles, nr_writable;
	struct list locking;	 /* handles through which a lock has been asked for */
	struct list locks;	 /* that this node holds */
	struct session *session; /* if home is another node */
	struct list session_link;
	struct leased_open leased;
	enum pin pin;
	uint32_t pin_disk;
	bool is_marked_locked, must_revoke, is_revoked; /* see revoke.h; the last, if no open has come since */
	struct group_commit revocations;
	struct grants *grants; /* while a handle has any */
	bool is_writer, may_be_setid;
	struct map map;
	struct crowd_pace claims_pace, growth_pace;
	int64_t replica_pause_ns; /* it had no lease, so its replica is left alone until then */
	struct spread spread;
	bool is_known_reader; /* home knows, or a recall will tell it, that this node may have read some of the file */
	struct growth growth;
	struct unsecured unsecured;
	struct mutex appending; /* one request at a time uses `append` */
	struct append_call append;
	unsigned int nr_unshared_writes; /* the kernel's that are under way, and began while growth was not reported */
	int64_t written_ns, noted_ns;	 /* our last write, and the last that home has heard of */
	/* Page caches: see fs/meta/coherence/pages.h. Writes are reported while the two counts differ. */
	bool caches_pages;
	uint64_t times_watched, times_unwatched;
	unsigned int nr_watching; /* requests under way after which it caches pages */
	unsigned int nr_cached;	  /* handles whose read() goes through the kernel's cache */
	uint64_t spare_drops;	  /* before all pages are given up: see serve_drop_pages() */
	bool met_writer;	  /* home has said at an open that the file is not quiet */
	bool told_appends;	  /* home has last heard of a writer with O_APPEND */
	unsigned int nr_repairs;  /* see open_file_repair() */
	struct waitq repaired;
	struct padding padding;
	unsigned int nr_mappable; /* see vfs_allow_mapping() */
	struct twins twins;
	unsigned int nr_writing_back; /* dirty pages, and reports of them, that are under way */
	struct waitq written_back;
	bool stored_outside_locks; /* through a mapping, since this node last held no lock */
	bool takes_turns;	   /* it has unlocked its last lock, other than by a close */
	uint64_t spoilt_id;	   /* writable handles up to this one were open when a dirty page was lost */
	int spoilt_err;
	/* For home, when the last writable handle is closed. */
	bool torn;
	uint64_t written_bytes;
};

struct handle {
	struct open_file *file;
	uint64_t id;
	bool writable, mappable, from_kernel;
	bool is_quiet;		 /* see vfs_open_reading() */
	bool cached, kept_pages; /* the kernel reads it through its cache, and has pages from an earlier open */
	bool must_check_replica; /* the open has left that to the first read, as there may be none */
	uint64_t version, size;	 /* of a quiet one, when it was opened */
	struct list locking_link;
	bool lost_lock, is_for_mapping;
	bool asked, granted, was_inflated;  /* the preload library's doing */
	uint16_t tally;			    /* see tallies.h */
	pid_t appending_thread;		    /* see NOTE_APPENDING */
	uint64_t append_offset, append_end; /* where the kernel believes that its last append ended, and the truth */
	struct mutex append_turn;	    /* keeps the requests of an asynchronous append in order */
	uint64_t run_first, run_end;	    /* the chunks of its latest unbroken run of write grants */
	struct stride stride;
	struct backing_readahead backing_readahead;
	struct readahead *readahead; /* its read-ahead */
};

enum repair {
	REPAIR_PAGES,
	REPAIR_SIZE,
};

/* Made if need be. The caller puts it. */
struct open_file *open_file_get(uint64_t ino);
void open_file_put(struct open_file *file);
/* NULL if the file is not open here. Borrowed until the next wait. */
struct open_file *open_file_find(uint64_t ino);
struct handle *handle_new(struct open_file *file, bool writable, bool from_kernel);
/* NULL if no file of that node has been open here. */
struct session *session_find(uint32_t node);
struct session *session_get(uint32_t node);

/* In the background, has the kernel drop the file's pages or ask for its size, as it may have missed a change. */
void open_file_repair(struct open_file *file, enum repair what);

void open_file_begin_write_back(struct open_file *file);
void open_file_end_write_back(struct open_file *file);
void open_file_await_write_backs(struct open_file *file);
/* The kernel forgets a page that it could not write back, and a mapping then shows the old bytes again. */
void open_file_spoil(struct open_file *file, int err);

/* While `stagectl prefetch --list` runs: hears how far a program has got in a file. Must not wait. */
extern void (*read_follower)(const struct handle *handle, uint64_t offset);

static inline void handle_note_read(const struct handle *handle, uint64_t offset)
{
	if (read_follower)
		read_follower(handle, offset);
}

/* How often a request is sent again because the map has changed under it. */
#define MAX_REMAPS 1000

#endif
