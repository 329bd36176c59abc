/*
 * Temporary files in the backing directory, and what the files behind content.h share.
 *
 *   content.c       sorts them by size
 *   copy_small.c    writes small files whole, many in a call, each at its home
 *   copy_large.c    at the flusher: what each large one holds, and which pieces it still needs
 *   copy_piece.c    copies one piece, at the node that holds most of it
 *   backing_read.c  reads
 */
#ifndef STAGEFS_STAGING_WRITEBACK_TEMP_FILE_H
#define STAGEFS_STAGING_WRITEBACK_TEMP_FILE_H

#include "fs/proto/backing.h"
#include "staging/writeback/backing_io.h"
#include "staging/writeback/protocol.h"

/* A regular file's next revision, under a temporary name. */
struct temp_file {
	uint64_t ino;
	uint32_t revision; /* above every one that has been committed */
	const char *dir;   /* absolute; it must not move during the call */
	/*
	 * Frees the chunks of a file that is open for writing, once the temporary file has them. From then on the
	 * temporary file holds the only copy, and must stay until it is committed or the inode is gone.
	 */
	bool evict;
	/* Where the revision that it builds on is lost, leaves holes rather than fail with -E_CHANGED_EXTERNALLY. */
	bool with_gaps;
	/* Of a file that is open for writing, copies only what is new, and not what was overwritten. */
	bool quick;
	/* A file that is resting counts as closed. */
	bool may_rest;
	/* It gets no permissions yet. */
	bool stays_private;
	/* If it changes meanwhile, its writers may be held up for a moment: see writer_hold.h. */
	bool may_hold;

	/* Results */
	int err;    /* -ESTALE: the inode is gone. The temporary file may exist whatever the error. */
	bool whole; /* it is exactly `version`, with mode, times and attributes, and is flushed: it may be committed */
	bool torn;  /* that version was not closed in good order */
	uint64_t version;   /* for backing_committed() */
	struct stamp stamp; /* of a temporary file that is whole */
	uint64_t written_bytes, freed_bytes;
};

/* Beside those of batch.h: chunks lie in a file that someone else has changed or removed. */
#define E_CHANGED_EXTERNALLY 350
/* Chunks were evicted to a temporary file that someone else has removed. */
#define E_TEMP_LOST 351
/* A node that was to write it lacks the backing directory. */
#define E_UNMOUNTED 352

/* Listings of the worker's leave it out, and temp_name_parse() knows it. */
struct name temp_file_name(uint64_t ino, uint32_t revision);
/* A batch whose only item is the temporary file. */
struct batch *temp_file_batch(const char *dir, uint64_t ino, uint32_t revision);
struct item *temp_file_add(struct batch *batch, uint64_t ino, uint32_t revision);
/* -E_TAMPERED if the temporary file is shorter. `channel` may be NULL. */
int temp_file_check_length(struct worker_channel *channel, const char *dir, const char *name, uint64_t length);
/* Waits for one of the channels that copying may take; the rest are for readers, whom copying may need. */
int copier_begin(struct worker_channel **channel);
void copier_end(struct worker_channel *channel);
/* In a handler: the directory after `head_len` bytes of payload, or NULL. Borrowed. */
const char *content_dir(const struct rpc *call, size_t head_len);

/* Zeros at the end do not count, since an object may end before its chunk does. Odd, and so no special value. */
uint64_t chunk_sum(const char *data, size_t len);

/* Those that turn out not to be small get -E_LARGE. */
void small_write(struct temp_file **temps, size_t count);
void large_write(struct temp_file *temp);

void fetch_init(struct backing_hooks *hooks);
rpc_handler small_serve, piece_serve, piece_serve_await, piece_serve_evict, piece_serve_sum;

#endif
