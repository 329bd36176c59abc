/* The text of a store's identity file: whose store it is, and whether it was stopped cleanly. */
#ifndef STAGEFS_PROTO_SUPERBLOCK_H
#define STAGEFS_PROTO_SUPERBLOCK_H

#include <limits.h>

#include "fs/base/util.h"
#include "fs/cluster/job.h"

#define SUPERBLOCK_FILE "identity"
/* Up to 3, the number told the kind of job. From then on only the lines for `mirrored` and `backing` do. */
#define FORMAT_PLAIN 1
#define FORMAT_BACKED 2
#define FORMAT_MIRRORED 3
#define FORMAT_CURRENT 4
#define SUPERBLOCK_MAX_BYTES (512 + 3 * PATH_MAX)

struct superblock {
	uint32_t format;
	uint8_t job_id[JOB_ID_BYTES];
	uint32_t node, nr_nodes;
	uint32_t disk, nr_disks;
	bool stopped;
	bool mirrored;	/* of a job with --copies 2; only then do the next two count */
	bool is_second; /* it is the second copy of `node`, inside the store of its partner */
	uint32_t epoch;
	char boot_id[64];
	char backing[PATH_MAX]; /* empty without --backing */
};

/* That of this node's own store. */
void superblock_describe(uint32_t disk, bool stopped, struct superblock *superblock);
/* Fills in the boot id of the running kernel. */
void superblock_set_boot(struct superblock *superblock);
/* Whether its machine went down while the store was open. */
bool superblock_is_unclean(const struct superblock *superblock);

/* `text` has SUPERBLOCK_MAX_BYTES. Returns the length, which does not depend on `stopped`. */
size_t superblock_print(const struct superblock *superblock, char *text);
/* `path` names the store in `why`. -EPROTONOSUPPORT for a store that this build cannot read, -EUCLEAN for damage. */
int superblock_parse(const char *text, size_t len, const char *path, struct superblock *superblock, struct reason *why);
int superblock_read(int fd, const char *path, struct superblock *superblock, struct reason *why);
/* Writes it in place, and flushes it. */
int superblock_write(int fd, const struct superblock *superblock);

#endif
