/*
 * The kernel's FUSE protocol, where libfuse as old as 3.3 does not reach: passthrough, mappings of direct_io handles,
 * O_TMPFILE, and the flags that say when set-ID bits must go. This is the only file that knows the wire format.
 */
#ifndef STAGEFS_FUSE_DEVICE_H
#define STAGEFS_FUSE_DEVICE_H

#define FUSE_USE_VERSION 31
#include <fuse_lowlevel.h>

#include "fs/cluster/counters.h"

/* What the kernel has agreed to. */
struct features {
	bool passthrough;
	bool direct_mmap;
};

/* Has libfuse answer INIT, which is in `request`, and adds what it cannot ask for. */
int device_start(struct fuse_session *session, const struct fuse_buf *request, bool want_passthrough,
		 struct features *features);
/* From here on, whatever is sent goes nowhere. */
void device_stop(void);

/* What libfuse does not pass on of a request. */
struct request_info {
	uint64_t unique;
	enum call_kind kind;
	uint64_t node_id;    /* the inode that it is about: for a copy, the target */
	uint64_t handles[2]; /* that it uses, or 0 */
	uint64_t interrupts; /* of an INTERRUPT: the request that it means */
	pid_t pid;
	bool is_release, is_flush;
	bool changes;	  /* the inode's content, attributes or entries */
	bool fills_cache; /* a READ for the page cache */
	bool drops_setid;
};

/* Also turns a TMPFILE into the CREATE that it is laid out as. The flags still have O_TMPFILE. */
struct request_info device_inspect(void *request, size_t len);

enum open_mode {
	OPEN_DAEMON,	  /* every read and write comes to the daemon */
	OPEN_CACHED,	  /* reads go through the page cache */
	OPEN_MAP_THROUGH, /* as OPEN_DAEMON, but mappings use the store's file */
	OPEN_THROUGH,	  /* all data goes to the store's file */
};

struct opened {
	uint64_t fh;
	enum open_mode mode;
	int backing_id;
};

/* These end `req`, and return -errno if the kernel no longer waits for it. `entry` is NULL unless it is a CREATE. */
int device_reply_open(fuse_req_t req, uint64_t unique, const struct fuse_entry_param *entry, struct opened opened);
/* Sends two pieces, of which the second may be empty. Waits, if they are large. */
int device_reply_data(fuse_req_t req, uint64_t unique, const void *const data[2], const size_t len[2]);

/* Answers a request behind libfuse's back, whose own reply then fails. */
void device_reply_error(uint64_t unique, int err);

/* Another connection to the mount, or -errno. When one is closed, only the requests that were read from it fail. */
int device_clone(void);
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
