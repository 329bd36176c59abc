/*
 * What the files behind content.h share, and what they ask of each other across nodes, with OP_CONTENT.
 *
 *   content.c        sorts drafts by size
 *   content_small.c  writes small files whole, many in a call, each at its home
 *   content_large.c  at the keeper: what each large draft holds, and which pieces it still needs
 *   content_piece.c  copies one piece, at the node that holds most of it
 *   fetch.c          reads
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CONTENT_CALLS_H
#define STAGEFS_STAGING_WRITEBACK_CONTENT_CALLS_H

#include "fs/net/rpc.h"
#include "staging/writeback/content.h"
#include "staging/writeback/outside.h"

enum content_kind {
	CONTENT_LOCATE,	 /* at the keeper -> struct located, and the directory */
	CONTENT_RECHECK, /* at the keeper */
	CONTENT_SMALL,	 /* `len` struct small_draft, and the directory -> the same structs; flags: the request's */
	CONTENT_PIECE,	 /* struct piece_sums, and the directory -> struct piece_sums */
	CONTENT_AWAIT,	 /* returns when no piece of the file is being copied here */
	CONTENT_EVICT,	 /* at home; struct piece_sums -> the bytes that were freed */
	CONTENT_SUM,	 /* at an owner -> the sum of one chunk */
	NR_CONTENT_KINDS,
};

#define PIECE_CHUNKS 16
#define PIECE_BYTES (PIECE_CHUNKS * CHUNK_BYTES)

/* Beside real sums, of what a draft holds of a chunk. */
#define SUM_HOLE 0
#define SUM_UNKNOWN 2

struct piece_sums {
	uint64_t sums[PIECE_CHUNKS];
	uint64_t written_bytes;
	struct temp_mark mark; /* of the draft */
	uint32_t skipped;      /* a bit for each chunk that is to be left as it is */
	uint32_t sparse;       /* pages of zeros become holes */
};

/* A batch whose only item is the draft. */
struct batch *draft_batch(const char *dir, uint64_t ino, uint32_t edition);
struct item *draft_add(struct batch *batch, uint64_t ino, uint32_t edition);
/* -E_TAMPERED if the draft is shorter. `channel` may be NULL. */
int draft_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length);
/* Waits for one of the lanes that copying may take; the rest are for readers, whom copying may need. */
int copier_begin(struct worker_channel **channel);
void copier_end(struct worker_channel *channel);
/* Appends `dir` to `head`, and calls. */
int content_call(uint32_t node, const struct content_req *req, const void *head, size_t head_len, const char *dir,
		 struct rpc *call);
/* In a handler: the directory after `head_len` bytes of payload, or NULL. Borrowed. */
const char *content_dir(const struct rpc *call, size_t head_len);

/* Those that turn out not to be small get -E_LARGE. */
void small_write(struct draft **drafts, size_t count);
void large_write(struct draft *draft);

void fetch_init(struct backing_hooks *hooks);
rpc_handler fetch_serve_locate, fetch_serve_recheck, small_serve, piece_serve, piece_serve_await, piece_serve_evict,
	piece_serve_sum;

#endif
