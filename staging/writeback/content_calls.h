/*
 * Drafts, and what the files behind content.h share.
 *
 *   content.c        sorts drafts by size
 *   content_small.c  writes small files whole, many in a call, each at its home
 *   content_large.c  at the keeper: what each large draft holds, and which pieces it still needs
 *   content_piece.c  copies one piece, at the node that holds most of it
 *   fetch.c          reads
 */
#ifndef STAGEFS_STAGING_WRITEBACK_CONTENT_CALLS_H
#define STAGEFS_STAGING_WRITEBACK_CONTENT_CALLS_H

#include "fs/proto/backing.h"
#include "staging/writeback/outside.h"
#include "staging/writeback/protocol.h"

/* A regular file's next edition, under a temporary name. */
struct draft {
	uint64_t ino;
	uint32_t edition; /* above every one that has landed */
	const char *dir;  /* absolute; it must not move during the call */
	/*
	 * Frees the chunks of a file that is open for writing, once the draft has them. From then on the draft holds
	 * the only copy, and must stay until it lands or the inode is gone.
	 */
	bool evict;
	/* Where the edition that it builds on is lost, leaves holes rather than fail with -E_CHANGED_OUTSIDE. */
	bool with_gaps;
	/* Of a file that is open for writing, copies only what the draft has never had, and not what was overwritten.
	 */
	bool quick;
	/* A file that is resting counts as closed. */
	bool may_rest;
	/* It gets no permissions yet. */
	bool stays_private;
	/* If it changes meanwhile, its writers may be held up for a moment: see holds.h. */
	bool may_hold;

	/* Results */
	int err;	    /* -ESTALE: the inode is gone. The draft may exist whatever the error. */
	bool whole;	    /* it is exactly `version`, with mode, times and attributes, and is flushed: it may land */
	bool torn;	    /* that version was not closed in good order */
	uint64_t version;   /* for backing_landed() */
	struct stamp stamp; /* of a draft that is whole */
	uint64_t written_bytes, freed_bytes;
};

/* Beside those of batch.h: chunks lie in a file that someone else has changed or removed. */
#define E_CHANGED_OUTSIDE 350
/* Chunks were evicted to a draft that someone else has removed. */
#define E_DRAFT_LOST 351
/* A node that was to write it lacks the backing directory. */
#define E_UNMOUNTED 352

/* Listings of the worker's leave it out, and temp_name_parse() knows it. */
struct name draft_name(uint64_t ino, uint32_t edition);
/* A batch whose only item is the draft. */
struct batch *draft_batch(const char *dir, uint64_t ino, uint32_t edition);
struct item *draft_add(struct batch *batch, uint64_t ino, uint32_t edition);
/* -E_TAMPERED if the draft is shorter. `channel` may be NULL. */
int draft_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length);
/* Waits for one of the lanes that copying may take; the rest are for readers, whom copying may need. */
int copier_begin(struct worker_channel **channel);
void copier_end(struct worker_channel *channel);
/* In a handler: the directory after `head_len` bytes of payload, or NULL. Borrowed. */
const char *content_dir(const struct rpc *call, size_t head_len);

/* Those that turn out not to be small get -E_LARGE. */
void small_write(struct draft **drafts, size_t count);
void large_write(struct draft *draft);

void fetch_init(struct backing_hooks *hooks);
rpc_handler small_serve, piece_serve, piece_serve_await, piece_serve_evict, piece_serve_sum;

#endif
