/* Finds where a range of an open file lies, from the client's copy of the map or from home. */
#ifndef STAGEFS_CLIENT_LOCATE_H
#define STAGEFS_CLIENT_LOCATE_H

#include "fs/client/open_file.h"
#include "fs/net/rpc.h"

#define BACKING_NODE (NO_NODE - 1)

/* The start of a range, as far as it has one owner. `node` is NO_NODE for a hole, or BACKING_NODE. */
struct located_range {
	struct object_req req;
	uint32_t node;
	uint32_t revision; /* at BACKING_NODE */
};

/* Each sets `piece` to the start of the range. */
int locate(struct open_file *file, uint64_t offset, uint64_t len, struct located_range *piece);
/* Makes this node a writer, and claims what has no owner yet, or loads it. */
int locate_for_writing(const struct handle *handle, uint64_t offset, uint64_t len, struct located_range *piece);
int become_writer(struct open_file *file);

/* Sends the piece's request to its owner. After -ESTALE the caller locates it again. */
int piece_call(struct open_file *file, const struct located_range *piece, uint32_t op, struct rpc *call);

#endif
