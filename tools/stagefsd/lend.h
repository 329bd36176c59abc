/*
 * How a second copy travels to the store that is made from it. Neither end is a daemon of the job: both are helpers
 * (restore.c) with a secret and node numbers of their own, so it makes no difference whether the job runs.
 */
#ifndef STAGEFS_STAGEFSD_LEND_H
#define STAGEFS_STAGEFSD_LEND_H

#include "fs/fsck/sums.h"
#include "fs/net/rpc.h"
#include "fs/proto/records.h"

/* The objects in one of a disk's folders, from the inode `first` on. The reply is as many as fit, in order. */
struct lend_list_req {
	uint64_t first;
	uint32_t disk, folder;
};

struct lent_object {
	uint64_t ino;
	struct second_state state;
};

/* As many bytes as the reply has room for. */
struct lend_read_req {
	uint64_t ino, offset;
	uint32_t disk, unused;
};

/* Zeros, which may go beyond what was asked for; then either bytes that are lost, or the payload. */
struct lend_read_rep {
	uint64_t zeros, lost;
};

/* Of the files that hold the records, as they are. */
enum lent_file {
	LENT_JOURNAL,
	LENT_JOURNAL_END,
	NR_LENT_FILES,
};

struct lend_file_req {
	uint64_t offset;
	uint32_t file, unused;
};

/* Numbers from 240. */
#define LEND_OPS(X)                                                          \
	X(240, LEND_LIST, lend_list_req, nothing, RPC_BULK | RPC_SLOW)       \
	X(241, LEND_READ, lend_read_req, lend_read_rep, RPC_BULK | RPC_SLOW) \
	X(242, LEND_FILE, lend_file_req, nothing, RPC_BULK | RPC_SLOW)

enum {
	LEND_OPS(RPC_OP_NUMBER)
};

extern const char *const lent_file_names[NR_LENT_FILES];

/* lend.c. Opens the second copy in the folders of job.disk_paths. Blocks. */
int lend_open(struct reason *why);
/* Before rpc_start(), at both ends. */
void lend_define(void);
void lend_serve(void);

/*
 * fetch.c, in a fiber: makes the data in the folders of job.disk_paths that of the copy, and puts its records into the
 * folder `scratch`, which lies in each of them. An object that is there already stays, unless it is shorter.
 */
int fetch_copy(uint32_t lender, const char *scratch, struct reason *why);

#endif
