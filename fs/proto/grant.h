/*
 * What the preload library asks of the daemon: an ioctl on an open file of the mount.
 *
 * The answer is about the run of chunks that starts at the asked offset. If it is granted, the process may read (and,
 * if it asked to write, write) that run in the store's file, at the file's own offsets. The chunks stay in that store
 * file until the kernel releases the handle, whatever is truncated meanwhile, so a stopped process holds nobody up.
 * A read that comes up short says nothing about the end of the file: only the mount knows that.
 *
 * Before each use the process compares the epoch with its word in the epochs file, and asks again if they differ.
 * That is how it learns that it should let go: reserved space was freed, a kernel has begun to cache pages, or a
 * descriptor was closed, which the daemon hears of however it was done.
 *
 * The kernel does not see a granted write, and its size of the file would stay behind. So a write that ends beyond what
 * every kernel knows, or after which the epoch has changed, is followed by a note. The only opener of a file can save
 * those: it inflates its kernel's size, by a fallocate() of the byte before GRANT_INFLATED_BYTES that changes nothing
 * else. Calls that go by that size then reach the daemon, which knows the true end. A write at that size is an append.
 * stat() and SEEK_END ask first, and every answer ends the inflation and changes the epoch.
 *
 * A grant on a file whose home is another node ends with the node's session there, and is then asked for again.
 *
 * A replica (fs/storage/replicas.h) is only lent. The loan ends with the node's lease on the file, and the replica
 * may be cut at any moment: so a read counts only if it began in time, and the epoch is still the same after it.
 *
 * The process counts what it moves, for `stagectl report`, in a tally of the handle's. Tallies lie in System V shared
 * memory, which goes with its last user, and where no disk can fail or hold up a store.
 */
#ifndef STAGEFS_PROTO_GRANT_H
#define STAGEFS_PROTO_GRANT_H

#include <fcntl.h>
#include <stdint.h>
#include <sys/ioctl.h>

#define GRANT_VERSION 4
#define GRANT_PATH_BYTES 1024
/* The epochs file is an array of uint32_t, to be mapped shared and read-only. The last changes if the daemon dies. */
#define GRANT_NR_EPOCHS 1023
#define GRANT_DAEMON_WORD GRANT_NR_EPOCHS
#define GRANT_EPOCHS_BYTES ((GRANT_NR_EPOCHS + 1) * sizeof(uint32_t))
/* Appends raise an inflated size further, by less than the span. */
#define GRANT_INFLATED_BYTES (0x5354414700000000ULL)
#define GRANT_INFLATED_SPAN (1ULL << 48)

#define GRANT_NR_TALLIES 4095

enum grant_answer {
	GRANT_GIVEN = 1, /* bytes first to end - 1, which include the asked offset */
	GRANT_NOT_HERE,	 /* use the mount for bytes first to end - 1, which include the asked offset */
	GRANT_NEVER,	 /* use the mount for this kind of access (reading, or writing) through this handle */
	GRANT_LENT,	 /* as GRANT_GIVEN, for reading a replica */
};

/* A file's name, and what fstat() must say of it: in a container, the name may mean another file. */
struct grant_file {
	uint64_t dev, ino;
	char path[GRANT_PATH_BYTES];
};

/* Each by "is it a write?". The process adds, and the daemon takes out. */
struct grant_tally {
	_Alignas(64) _Atomic uint64_t calls[2];
	_Atomic uint64_t bytes[2];
};

struct grant_tallies {
	uint64_t cookie; /* in a container, the identifier may mean other memory */
	struct grant_tally each[GRANT_NR_TALLIES];
};

struct grant {
	/* The question */
	uint32_t version;
	uint32_t write; /* 1 only if the process is about to write these bytes */
	uint64_t offset, len;
	/* The daemon does not see granted writes: where this one's unbroken run began, and the run before that. */
	uint64_t run_first, last_first, last_end;
	/* The answer */
	uint32_t answer;
	uint32_t epoch, epoch_index;
	uint32_t valid_us; /* unless 0: for how long, from before the question */
	uint64_t first, end;
	uint32_t daemon; /* the last word of the epochs file */
	uint32_t may_inflate;
	uint64_t known_bytes;	 /* a write that ends here or before needs no note */
	uint64_t store_bytes;	 /* with GRANT_GIVEN: how long that file is at least, while the epoch lasts */
	uint64_t tallies_cookie; /* these three with GRANT_GIVEN and GRANT_LENT */
	int32_t tallies_id;
	uint32_t tally;
	struct grant_file store;  /* with GRANT_GIVEN. A file may have one on each of the node's disks */
	struct grant_file epochs; /* the same for all files of a mount */
};

enum grant_note_kind {
	NOTE_WROTE = 1, /* `len` bytes at `offset`, which is answered with the new known_bytes */
	NOTE_APPENDING, /* while `len` is 1, this thread's writes have RWF_APPEND */
	NOTE_SHORTENED, /* someone else has cut off the end of the store file whose inode number is `offset` */
	NOTE_TELL, /* `offset` is the descriptor's. It is put right if it comes from an append that another overtook */
	NOTE_UNCOUNTED, /* the process cannot reach the tallies */
};

struct grant_note {
	uint32_t kind, may_inflate;
	uint64_t offset, len;
};

/*
 * Before Linux 6.6, only a descriptor that goes through the kernel's cache can be mapped shared, and writes through one
 * would not be exact. So the library opens the file again, with flags that mean nothing together, maps that descriptor
 * and closes it. That close ends no lock.
 */
#define GRANT_MAPPING_FLAGS (O_RDWR | O_ASYNC | O_NONBLOCK | O_DSYNC)

/* Any failure means: use the mount. */
#define GRANT_IOCTL _IOWR('S', 0xb5, struct grant)
#define GRANT_NOTE_IOCTL _IOWR('S', 0xb6, struct grant_note)

#endif
