/* What nodes ask of each other for write-back. */
#ifndef STAGEFS_STAGING_WRITEBACK_PROTOCOL_H
#define STAGEFS_STAGING_WRITEBACK_PROTOCOL_H

#include "fs/proto/protocol.h"
#include "staging/common/batch.h"

#define FLUSHER 0

#define FORGET_MOST 64
#define RENOTE_MOST 128

/* An inode as it is now. */
struct inode_state {
	struct attr attr;
	uint64_t place, xattr_sum;
	int32_t err; /* -ESTALE: it is gone */
	uint16_t flags;
	bool is_open : 1;
	bool has_chosen_acls : 1;
	bool has_sure_name : 1; /* see name_is_sure() */
	bool appends : 1;	/* it is open with O_APPEND */
	uint8_t in_order;	/* each change that has not been committed was closed in good order */
};

struct dirty_count {
	uint64_t changes, files, bytes;
};

struct changelog_mark {
	uint64_t seq;
	int64_t now_ns;
};

struct change_ack {
	uint64_t id, hash, seq;
};

struct collect_req {
	uint64_t offset, pin;
};

struct described {
	struct inode_state state;
	char name[NAME_BYTES + 1];
};

struct renote_req {
	uint64_t dir, cookie, uncovered;
};

struct renote_rep {
	uint64_t cookie; /* 0 at the end */
	uint32_t noted, nr_dirs;
	uint64_t dirs[RENOTE_MOST];
};

struct locate_req {
	uint64_t ino;
	uint32_t revision, unused;
};

/* A struct backing_use, whose name is the payload. The reply says for how many nanoseconds the look counts. */
struct look_req {
	uint64_t kind, dir, ino;
};

struct small_req {
	uint32_t count, flags; /* the flags are those of the worker's request */
};

#define PIECE_CHUNKS 16
#define PIECE_BYTES (PIECE_CHUNKS * CHUNK_BYTES)

/* Beside real sums, of what a temporary file holds of a chunk. */
#define SUM_HOLE 0
#define SUM_UNKNOWN 2

struct piece_sums {
	uint64_t sums[PIECE_CHUNKS];
	uint64_t written_bytes;
	struct temp_mark mark; /* of the temporary file */
	uint32_t skipped;      /* a bit for each chunk that is to be left as it is */
	uint32_t sparse;       /* pages of zeros become holes */
};

struct write_piece_req {
	uint64_t ino, offset, len;
	uint32_t revision, unused;
	struct piece_sums state;
};

/* To the flusher. The payload of WB_LOCATE's reply is a struct located, up to the end of its directory. */
#define FLUSHER_OPS(X)                                               \
	X(150, WB_WAKE, nothing, nothing, 0)                         \
	X(151, WB_HURRY, nothing, number_rep, RPC_UNHELD | RPC_SLOW) \
	X(152, WB_LOCATE, locate_req, nothing, 0)                    \
	X(153, WB_RECHECK, ino_req, nothing, RPC_UNHELD | RPC_SLOW)  \
	X(154, WB_LOOK, look_req, number_rep, RPC_UNHELD | RPC_SLOW)

/*
 * To a home: see changelog.h. The payloads, of the request -> of the reply:
 *   WB_COLLECT      -> a page of struct change, each with its name; the result is 1 if more follow
 *   WB_DESCRIBE     inode numbers -> a struct described for each
 *   WB_FORGET       an array of struct change_ack
 *   WB_RENOTE       -> struct renote_rep
 *   WB_RENOTE_NAME  the name
 *   WB_IS_NOTED     the name of an entry, or nothing; the reply is the entry's inode
 */
#define CHANGES_OPS(X)                                  \
	X(160, WB_MARK, nothing, changelog_mark, 0)     \
	X(161, WB_COLLECT, collect_req, nothing, 0)     \
	X(162, WB_UNPIN, nothing, nothing, 0)           \
	X(163, WB_DESCRIBE, nothing, nothing, 0)        \
	X(164, WB_FORGET, nothing, nothing, 0)          \
	X(165, WB_RENOTE, renote_req, nothing, 0)       \
	X(166, WB_RENOTE_NAME, ino_req, nothing, 0)     \
	X(167, WB_COUNT_DIRTY, nothing, dirty_count, 0) \
	X(168, WB_REWRITE, ino_req, nothing, 0)         \
	X(169, WB_HOLD, ino_req, nothing, 0)            \
	X(170, WB_RELEASE, ino_req, nothing, 0)         \
	X(171, WB_IS_NOTED, ino_req, number_rep, 0)     \
	X(172, WB_IS_CLEAN, nothing, nothing, 0)

/*
 * To the nodes that move data:
 *   WB_WRITE_SMALL   at the home; payload: `count` struct small_temp, and the directory -> the same structs
 *   WB_WRITE_PIECE   payload: the directory
 *   WB_AWAIT_PIECES  returns when no piece of the file is being copied there
 *   WB_EVICT_PIECE   at the home; the result is the number of bytes freed
 *   WB_SUM_CHUNK     at the chunk's owner
 */
#define CONTENT_OPS(X)                                         \
	X(180, WB_WRITE_SMALL, small_req, nothing, 0)          \
	X(181, WB_WRITE_PIECE, write_piece_req, piece_sums, 0) \
	X(182, WB_AWAIT_PIECES, ino_req, nothing, 0)           \
	X(183, WB_EVICT_PIECE, write_piece_req, nothing, 0)    \
	X(184, WB_SUM_CHUNK, object_req, number_rep, 0)

#define WRITEBACK_OPS(X) FLUSHER_OPS(X) CHANGES_OPS(X) CONTENT_OPS(X)

enum {
	WRITEBACK_OPS(RPC_OP_NUMBER)
};

#endif
