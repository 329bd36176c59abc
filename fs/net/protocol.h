/*
 * What nodes say to each other: the table of operations, and their fixed parts.
 *
 * Fields are in the host's byte order, which the handshake checks. A change here raises PROTOCOL_VERSION; only equal
 * versions talk. Structs marked "stored" are also part of the store format.
 */
#ifndef STAGEFS_NET_PROTOCOL_H
#define STAGEFS_NET_PROTOCOL_H

#include <stdint.h>

#define PROTOCOL_VERSION 1

#define NAME_BYTES 255
#define CHUNK_BYTES (1ULL << 20)
#define FILE_MAX_BYTES ((uint64_t)INT64_MAX)
#define NO_NODE UINT32_MAX

/* An inode's number carries its home: the node that made it, and keeps its attributes, chunk map and locks. */
#define ROOT_INO 1
#define INO_SERIAL_BITS 44

static inline uint32_t ino_home(uint64_t ino)
{
	return (uint32_t)(ino >> INO_SERIAL_BITS);
}

/* Stored. */
struct attr {
	uint64_t ino;
	uint64_t parent; /* the directory that it was last given a name in */
	uint64_t size;
	uint64_t used_bytes;
	uint64_t rdev;
	int64_t atime_ns, mtime_ns, ctime_ns;
	/* Rises when the content may have changed. Two equal versions, both seen with no writers, are one content. */
	uint64_t version;
	uint64_t saved_version; /* see SET_SAVED */
	uint32_t generation;	/* of the chunk map: rises when a claim ends or moves */
	uint32_t mode, nlink, uid, gid;
	uint32_t layout;  /* enum layout */
	uint32_t writers; /* nodes that have written and not yet closed, or may write unseen */
	uint32_t unused;
};

enum {
	SET_MODE = 1 << 0,
	SET_UID = 1 << 1,
	SET_GID = 1 << 2,
	SET_SIZE = 1 << 3,
	SET_ATIME = 1 << 4,
	SET_MTIME = 1 << 5,
	SET_ATIME_NOW = 1 << 6,
	SET_MTIME_NOW = 1 << 7,
	SET_LAYOUT = 1 << 8,	  /* of a directory */
	SET_SAVED = 1 << 9,	  /* records that `saved_version` has a copy outside the job; changes no time */
	SET_DROP_SETID = 1 << 10, /* clears set-user-ID, and set-group-ID of a group-executable file */
};

struct attr_change {
	uint32_t what; /* SET_ bits */
	uint32_t mode, uid, gid, layout, unused;
	uint64_t size, saved_version;
	int64_t atime_ns, mtime_ns;
};

/* Chunks first to end - 1 belong to one node. */
struct extent {
	uint64_t first, end;
	uint32_t node;
	uint32_t tentative; /* claimed ahead by a writer, which may give it back: not to be cached */
};

struct space {
	uint64_t used_bytes, free_bytes, used_inodes, free_inodes;
};

/* For an operation with no fixed part, or one whose payload says it all. */
struct nothing {
	uint64_t unused;
};

#include "fs/net/messages.h"

/* Number, name, request, reply, and whether it has the connection for bulk data. Append; never reuse a number. */
#define OPERATIONS(X)                          \
	X(1, PING, nothing, nothing, false)    \
	X(2, CONTROL, nothing, nothing, false) \
	X(3, STAGING, nothing, nothing, false) \
	X(4, STAGING_BULK, nothing, nothing, true)

#define OP_NUMBER(number, name, req, rep, bulk) OP_##name = (number),
enum op {
	OPERATIONS(OP_NUMBER) NR_OPS
};
#undef OP_NUMBER

#endif
