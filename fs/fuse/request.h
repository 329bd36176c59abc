/* A request of the kernel's, taken apart. Its handler runs in a fiber of its own. */
#ifndef STAGEFS_FUSE_REQUEST_H
#define STAGEFS_FUSE_REQUEST_H

#include <fcntl.h>
#include <limits.h>
#include <sys/types.h>

#include "fs/base/list.h"
#include "fs/cluster/counters.h"
#include "fs/fuse/wire.h"

struct fuse_request {
	uint64_t unique;
	uint32_t opcode;
	uint64_t node_id;
	uid_t uid;
	gid_t gid;
	pid_t pid;
	union fuse_in in;
	const char *data; /* what follows that: names, each with its NUL, or bytes */
	size_t data_len;
	uint64_t nr_cuts; /* the gate's, when it began */
	/* For interrupt.h. */
	uint64_t changed_id; /* the inode whose content, attributes or entries it changes, or 0 */
	uint64_t handles[2]; /* that it uses, or 0 */
	struct list link;
	unsigned int looks;
	bool interrupted, abandoned;
	/* If the handler sets it, it is called when a signal reaches the caller. It must not wait. */
	void (*on_interrupt)(void *arg);
	void *interrupt_arg;
};

static inline bool request_is_append(const struct fuse_request *request)
{
	return request->opcode == FUSE_WRITE && request->in.write.flags & O_APPEND &&
	       !(request->in.write.write_flags & FUSE_WRITE_CACHE);
}

/* A handler returns this if it has answered, or if no answer is due. Else 0 or -errno, which is then the answer. */
#define ANSWERED INT_MAX

enum {
	USES_HANDLE = 1 << 0,
	CHANGES_INODE = 1 << 1,
};

struct fuse_op {
	uint32_t opcode;
	int (*handler)(struct fuse_request *request);
	size_t in_len; /* of its member of union fuse_in */
	enum call_kind kind;
	unsigned int flags;
};

#endif
