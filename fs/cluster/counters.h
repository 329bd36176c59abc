/*
 * What this node's I/O has been since it mounted, for `stagectl report`.
 *
 * Every function is called under the node lock, and none waits. The memory is fixed: the timeline's steps double as the
 * job goes on, and the table of files keeps the busy ones. There is no timer, so an idle daemon stays asleep.
 */
#ifndef STAGEFS_CLUSTER_COUNTERS_H
#define STAGEFS_CLUSTER_COUNTERS_H

#include "fs/base/util.h"

/* Class i holds sizes from 2^(i-1) to 2^i - 1; class 0 holds 0, and the last holds all from 1 MiB on. */
#define NR_SIZE_CLASSES 22
#define NR_TIMELINE_STEPS 128
#define FIRST_STEP_NS (NS_PER_S / 64)
#define NR_COUNTED_FILES 4096

/* The kernel's requests, other than for data. Each kind has the name that the report gives it. */
#define CALL_KINDS(X)                \
	X(LOOKUP, "lookup")          \
	X(STAT, "stat")              \
	X(OPEN, "open")              \
	X(CREATE, "create")          \
	X(CLOSE, "close")            \
	X(REMOVE, "remove")          \
	X(RENAME, "rename")          \
	X(LIST, "list")              \
	X(SET_ATTRIBUTES, "setattr") \
	X(SYNC, "fsync")             \
	X(LOCK, "lock")              \
	X(OTHER, "other")

#define CALL_KIND_ID(id, name) CALL_##id,
enum call_kind {
	CALL_KINDS(CALL_KIND_ID) NR_CALL_KINDS,
	CALL_UNCOUNTED = NR_CALL_KINDS, /* counted as data, or no process waits for it */
};
#undef CALL_KIND_ID

/* In all of these, an array of two is indexed by `write`. */

struct call_counts {
	uint64_t calls, ns;
};

struct data_counts {
	uint64_t calls, ns, bytes;
	uint64_t sizes[NR_SIZE_CLASSES];
};

/* Bytes that stayed on this node, and that crossed the network. */
struct reach_counts {
	uint64_t local, remote;
};

struct timeline_step {
	uint64_t bytes[2]; /* by programs */
	uint64_t staged_bytes, calls;
};

struct counters {
	int64_t started_ns, step_ns;
	struct call_counts calls[NR_CALL_KINDS];
	struct data_counts data[2];
	struct reach_counts mount[2], staging[2];
	uint64_t served_bytes[2]; /* in this node's store, for other nodes */
	uint64_t opens, passthrough_opens[2];
	uint64_t passthrough_bytes; /* written */
	uint64_t grants[2], preload_calls[2], preload_bytes[2], preload_uncounted;
	uint64_t files_dropped; /* from the table, to make room */
	struct timeline_step timeline[NR_TIMELINE_STEPS];
};

struct file_counts {
	uint64_t ino;	 /* 0 in a free slot */
	uint64_t weight; /* how busy it is; includes the weight of the file whose slot it took */
	uint64_t bytes[2], calls, ns, opens, passthrough_opens, preload_bytes;
};

void counters_start(void);

/* `began_ns` is monotonic_ns() from before the work. */
void counters_call(enum call_kind kind, int64_t began_ns);
/* A read or write of the kernel's. `result` is its length, or -errno. */
void counters_data(uint64_t ino, bool write, int64_t result, int64_t began_ns);
void counters_opened(uint64_t ino, bool write, bool passthrough);
void counters_granted(bool write);
/* What the preload library has moved by itself since it was last looked at. `ino` is 0 if it is not known. */
void counters_preload(uint64_t ino, bool write, uint64_t calls, uint64_t bytes);
/* A process moves a file's data without counting it. */
void counters_preload_uncounted(void);
/* Passthrough writes have made a file grow by so much. */
void counters_passthrough(uint64_t ino, uint64_t bytes);
/* Data that a client on this node has moved, and that its owner has moved for another node. Errors count for nothing.
 */
void counters_piece(bool from_kernel, bool write, bool remote, int64_t result);
void counters_served(bool write, int64_t result);
/* At the inode's home, as its record goes: a busy file's name is kept, and those of the last few directories. */
void counters_removed(uint64_t ino, bool is_directory, uint64_t parent, const char *name);

/* These lend what they return until the next wait. */

/* With the timeline brought up to now. `nr_steps` is how much of it has begun. */
const struct counters *counters_read(size_t *nr_steps);
/* Sets `busiest` to up to `most` files, in order. Returns how many. */
size_t counters_busiest(const struct file_counts **busiest, size_t most);
/* NULL if the file is not in the table. */
const struct file_counts *counters_file(uint64_t ino);
/* What counters_removed() kept, or NULL. */
const char *counters_last_name(uint64_t ino, uint64_t *parent);

/* How busy a file is, by its counts alone. */
uint64_t file_counts_weight(const struct file_counts *file);

#endif
