/* What this node knows of the files that it has open. For the client's own files. */
#ifndef STAGEFS_CLIENT_HANDLE_H
#define STAGEFS_CLIENT_HANDLE_H

#include "fs/client/backing_readahead.h"
#include "fs/client/caller.h"
#include "fs/client/growth.h"
#include "fs/client/kernel.h"
#include "fs/client/map.h"
#include "fs/client/twins.h"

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
	enum pin pin;
	uint32_t pin_disk;
	bool is_marked_locked, must_revoke, is_revoked; /* see revoke.h; the last, if no open has come since */
	struct group_commit revocations;
	struct grants *grants; /* while a handle has any */
	bool is_writer, may_be_setid;
	struct map map;
	struct growth growth;
	struct mutex appending; /* keeps the requests of an asynchronous append in order */
	struct append_call append;
	unsigned int nr_unshared_writes; /* the kernel's that are under way, and began while growth was not reported */
	int64_t written_ns, noted_ns;	 /* our last write, and the last that home has heard of */
	/* Page caches: see fs/meta/coherence/pages.h. Writes are reported while the two counts differ. */
	bool caches_pages;
	uint64_t times_watched, times_unwatched;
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
	struct list locking_link;
	bool lost_lock;
	bool asked, granted, was_inflated;  /* the preload library's doing */
	pid_t appending_thread;		    /* see NOTE_APPENDING */
	uint64_t append_offset, append_end; /* where the kernel believes that its last append ended, and the truth */
	uint64_t run_first, run_end;	    /* the chunks of its latest unbroken run of write grants */
	struct backing_readahead backing_readahead;
	struct readahead *readahead; /* its read-ahead */
};

void handle_serve(void);

void open_file_put(struct open_file *file);
/* NULL if the file is not open here. Borrowed until the next wait. */
struct open_file *open_file_find(uint64_t ino);
/* The note that goes with a request about `ino`, and what to call once home has answered it. */
struct note_req note_take(uint64_t ino);
void note_delivered(const struct note_req *note);

/* Some kernel has begun to cache the file's pages. */
void open_file_watched(struct open_file *file);
ssize_t open_file_read(struct open_file *file, bool from_kernel, void *buffer, size_t len, uint64_t offset);
/* Writes a range within one chunk: `data` is as merge_write() takes it. */
int handle_merge(struct handle *handle, const char *data, size_t len, uint64_t offset);
void open_file_begin_write_back(struct open_file *file);
void open_file_end_write_back(struct open_file *file);
void open_file_await_write_backs(struct open_file *file);
/* The kernel forgets a page that it could not write back, and a mapping then shows the old bytes again. */
void open_file_spoil(struct open_file *file, int err);
/* After every change of the file's data. With `written_back`, this node's own pages are its source. */
int open_file_wrote(struct open_file *file, uint64_t offset, uint64_t len, bool written_back);

#endif
