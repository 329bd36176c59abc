/*
 * The sync state: what the job knows of external files that it has read or written. It is kept by external path, so it
 * outlives an application that replaces a file with a new one, and is spread over the nodes by directory.
 */
#ifndef STAGEFS_STAGING_COPY_SYNC_STATE_H
#define STAGEFS_STAGING_COPY_SYNC_STATE_H

#include "staging/common/request.h"
#include "staging/copy/keys.h"

#define PIECE_MOST_BLOCKS 32
/* The version of a file that was copied while it had writers. */
#define NO_VERSION UINT64_MAX

/* Stored. */
enum {
	COPY_EARLY = 1 << 0,   /* an early pass has made it, and no stage-out has confirmed it */
	COPY_FOLLOWS = 1 << 1, /* the file stayed on the mount, so if it is gone, the job has removed or renamed it */
};

/* Stored. At the end of a copy, these two files were equal. An `ino` of 0 says that nothing is known. */
struct copy_record {
	uint64_t path_hash_in_mount; /* a hash of the file in the mount's path */
	uint64_t ino, version;
	int64_t ctime_ns;
	uint64_t external_ino, external_size;
	int64_t external_mtime_ns, external_ctime_ns;
	uint64_t nonce;
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
	uint8_t from_in;      /* the external file is the original */
	uint8_t traits;	      /* COPY_ bits */
	uint8_t torn;	      /* the one in the mount was not whole */
	uint8_t foreign_prev; /* see ITEM_FOREIGN_PREV */
	uint32_t permissions; /* stamp_permissions() of the one in the mount, or 0 */
#else
	uint32_t permissions;
	uint8_t foreign_prev, torn, traits, from_in;
#endif
};

/* Stored. A large file's temporary copy. */
struct temp_record {
	uint64_t nonce, path_hash_in_mount, temp_ino;
	struct stamp source;
};

/* Stored. A piece that has been written and flushed, in the copy that `nonce` names. */
struct piece_record {
	uint64_t nonce;
	uint64_t sums[PIECE_MOST_BLOCKS]; /* 0 for a block without data, or whose sum was not taken */
};

void sync_state_init(void);
uint64_t sync_state_path_hash(const struct batch *batch, const struct item *item);

/*
 * One record for each item: about the same file in the mount; or else about one that had its path; or else, for a
 * stage-out, about any that was equal to the target as it is now.
 */
int sync_state_get_copies(const struct batch *batch, struct copy_record *records);
/* Whether the record is of another file that had the path of a stage-out's source. */
bool sync_state_is_supplanted(const struct batch *batch, const struct item *item, const struct copy_record *record);
/* For an item's `synced_permissions`. */
uint32_t sync_state_permissions(const struct copy_record *record, const struct stamp *target);
/* Records that each item's two stamps go together. */
int sync_state_put_copies(const struct batch *batch);
/* Whether an external file is as the record has it. */
bool sync_state_describes(const struct copy_record *record, const struct stamp *external);
/* The same has been done to its names, and it now looks like this. */
void sync_state_restamp(struct copy_record *record, const struct stamp *external);
/* Stores one given record for each item, under the record's own path in the mount. */
int sync_state_put_records(const struct batch *batch, const struct copy_record *records);

/* On its node: finds the first record of the key's external file, from the key on, and leaves its key there. */
int sync_state_seek_copy(struct key *key, struct copy_record *record);
int sync_state_next_copy(struct key *key, struct copy_record *record);

/* For a batch's only item. A missing record reads as zeros. */
int sync_state_get_temp(const struct batch *batch, struct temp_record *record);
int sync_state_put_temp(const struct batch *batch, const struct temp_record *record);
int sync_state_get_piece(const struct batch *batch, uint64_t offset, struct piece_record *record);
int sync_state_put_piece(const struct batch *batch, uint64_t offset, const struct piece_record *record);

#endif
