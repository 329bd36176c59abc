/* What a node asks of its partner, and of its witnesses. */
#ifndef STAGEFS_MIRROR_PROTOCOL_H
#define STAGEFS_MIRROR_PROTOCOL_H

#include "fs/fsck/sums.h"
#include "fs/net/rpc.h"
#include "fs/storage/disk.h"

/* The gate waits for these, so they must wait for nothing that waits at the gate. */
#define RPC_MIRROR (RPC_UNHELD | RPC_UNGATED)

/* The partner has a current journal, and while all records are sent anew, a next one. */
enum parcel_kind {
	PARCEL_OPEN,	/* begins a link, and a next journal; the current one is left as it is */
	PARCEL_RENEW,	/* begins a next journal */
	PARCEL_RECORDS, /* entries for the next */
	PARCEL_CHANGES, /* entries for both: whole commits, or none */
	PARCEL_INSTALL, /* the next becomes the current */
	PARCEL_EDITION, /* the copy is whole, names and data */
};

/* A link's parcels come one at a time, and any failure ends it. */
struct parcel_req {
	uint64_t link;
	uint64_t edition;
	uint32_t kind, unused;
};

/* The copies of `node` whose edition is below `floor` are out of date. */
struct floor_req {
	uint64_t floor;
	uint32_t node, unused;
};

enum {
	PUT_CUT = 1 << 0,   /* first, the object ends at `cut_to` if it is longer */
	PUT_STATE = 1 << 1, /* after the range, it gets `state` */
	PUT_KNOWN = 1 << 2, /* it has been given a state before */
};

/* The payload is the sums, and the range's first bytes. The rest of the range is zeros. Empty, it asks for room. */
struct put_req {
	uint64_t ino, offset, len, cut_to;
	struct second_state state;
	uint32_t disk, flags;
	uint32_t nr_sums, unused;
};

struct put_rep {
	struct shares shares;
	uint32_t is_full, unused; /* nothing but the cut can be relied on */
};

/* The result is 1 if the partner has the range, and the sums_digest() of its sums is the same. */
struct compare_req {
	uint64_t ino, offset, len, digest;
	uint32_t disk, unused;
};

/*
 * LIST: the objects of a folder from `ino` on, as the payload; the reply is the first folder from there that has any.
 * DESCRIBE: that of `ino`; the result is 1 if it has a state. DROP: the payload is a row of inode numbers.
 */
struct list_objects_req {
	uint64_t ino;
	uint32_t disk, folder;
};

struct listed_object {
	uint64_t ino, length;
	int64_t mtime_ns; /* 0 unless the copy is exactly what the owner had at that time */
};

/* Numbers from 220. With RPC_UPKEEP they are not deferred behind requests that wait at the gate. */
#define MIRROR_NAMES_OPS(X)                                                 \
	X(220, MIRROR_PARCEL, parcel_req, nothing, RPC_MIRROR | RPC_UPKEEP) \
	X(221, MIRROR_FLOOR, floor_req, nothing, RPC_MIRROR | RPC_UPKEEP)

/* Numbers from 225. */
#define MIRROR_DATA_OPS(X)                                                                \
	X(225, SECOND_PUT, put_req, put_rep, RPC_MIRROR | RPC_UPKEEP | RPC_BULK)          \
	X(226, SECOND_COMPARE, compare_req, nothing, RPC_MIRROR | RPC_UPKEEP)             \
	X(227, SECOND_DESCRIBE, list_objects_req, listed_object, RPC_MIRROR | RPC_UPKEEP) \
	X(228, SECOND_LIST, list_objects_req, number_rep, RPC_MIRROR | RPC_UPKEEP)        \
	X(229, SECOND_DROP, list_objects_req, put_rep, RPC_MIRROR | RPC_UPKEEP)

#define MIRROR_OPS(X) MIRROR_NAMES_OPS(X) MIRROR_DATA_OPS(X)

enum {
	MIRROR_OPS(RPC_OP_NUMBER)
};

#endif
