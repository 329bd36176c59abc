/* /dev/fuse: agreeing on a session, answering requests, and telling the kernel of changes. libfuse only mounts. */
#ifndef STAGEFS_FUSE_DEVICE_H
#define STAGEFS_FUSE_DEVICE_H

#include "fs/base/util.h"
#include "fs/fuse/wire.h"

/* What the kernel has agreed to. */
struct features {
	bool passthrough;
	bool direct_mmap;
	bool drops_overtake; /* it throws away attributes whose inode has been dropped since it asked for them */
};

/* Reads the kernel's INIT from the mount's descriptor, which must be ready, and answers it. */
int device_start(int fd, bool want_passthrough, struct features *features);
/* From here on, whatever is sent goes nowhere. */
void device_stop(void);

enum open_mode {
	OPEN_DAEMON,	  /* every read and write comes to the daemon */
	OPEN_CACHED,	  /* reads go through the page cache */
	OPEN_KEPT,	  /* the same, and the open does not empty that */
	OPEN_MAP_THROUGH, /* as OPEN_DAEMON, but mappings use the store's file */
	OPEN_THROUGH,	  /* all data goes to the store's file */
};

struct opened {
	uint64_t fh;
	enum open_mode mode;
	int backing_id;
};

/*
 * Whether small replies go through outbox.h, where none is seen to fail. While the mount lasts, the kernel refuses only
 * a second reply to a request.
 */
void device_defer_replies(bool defers);

/* These return -errno if the kernel no longer waits for the answer. */
int device_reply(uint64_t unique, const void *body, size_t len);
/*
 * For attributes, an entry or a listing with entries, whose timeouts were reckoned after `began_ns`. The kernel counts
 * them from when it gets them, so they are cleared if the daemon has been held up since.
 */
int device_reply_leased(uint64_t unique, void *body, size_t len, bool has_entries, int64_t began_ns);
/* `entry` is NULL unless the request makes a file. */
int device_reply_open(uint64_t unique, const struct fuse_entry_out *entry, struct opened opened);
/* Sends two pieces, of which the second may be empty. Waits, if they are large. */
int device_reply_data(uint64_t unique, const void *const data[2], const size_t len[2]);
/* `err` is 0 or an errno. */
void device_reply_error(uint64_t unique, int err);

/* Another connection to the mount, or -errno. When one is closed, only the requests that were read from it fail. */
int device_clone(void);
/* An unused /dev/fuse for it, where one that the daemon opens would not do. */
void device_give_spare(int fd);
/* For the process that is given it. The second waits for one request at most, and fails it. */
void device_adopt(int fd);
void device_refuse_request(int timeout_ms);

/* These may block, and need no node lock. An offset below 0 drops only attributes. */
int device_drop_inode(uint64_t ino, int64_t offset, int64_t len);
int device_drop_name(uint64_t dir, const char *name);
/* Waits for the lock of the file's last page. */
int device_raise_size(uint64_t ino, uint64_t size);

/* Returns an id for `fd`, or -errno. */
int device_backing_open(int fd);
void device_backing_close(int id);

#endif
