/* What staging on one node asks of staging on another. */
#ifndef STAGEFS_STAGING_COPY_MESSAGE_H
#define STAGEFS_STAGING_COPY_MESSAGE_H

#include "fs/net/rpc.h"

/*
 * Node 0 leads the job's transfers, and another stands in while it is lost. A transfer's ID tells its leader. Requests
 * name one pass of a transfer: its ID, with the pass's number in the top bits.
 */
#define LEADER 0
#define IDS_PER_LEADER 1000000000ULL
#define PASS_SHIFT 47

static inline uint64_t transfer_id_of(uint64_t pass)
{
	return pass & ((1ULL << PASS_SHIFT) - 1);
}

static inline uint32_t leader_of(uint64_t pass)
{
	return (uint32_t)(transfer_id_of(pass) / IDS_PER_LEADER);
}

enum stop {
	STOP_NONE,
	STOP_AGAIN,	  /* as the next, and then the leader starts another pass */
	STOP_INTERRUPTED, /* what is worth resuming stays */
	STOP_CANCELLED,	  /* no temporary file stays */
};

/* Name, and its key in JSON. */
#define COUNTS(X)                                                                     \
	X(FILES, "files")                                                             \
	X(BYTES, "bytes")                                                             \
	X(TOTAL_FILES, "total_files") /* found so far to need copying */              \
	X(TOTAL_BYTES, "total_bytes") /* their sizes */                               \
	X(DONE_BYTES, "done_bytes")   /* of those: copied, holes, or there already */ \
	X(REUSED_BYTES, "reused_bytes")                                               \
	X(DIRECTORIES, "directories")                                                 \
	X(UNCHANGED, "unchanged")                                                     \
	X(SKIPPED, "skipped")                                                         \
	X(REMOVED, "removed")                                                         \
	X(DELETED, "deleted")                                                         \
	X(CONFLICTS, "conflicts")                                                     \
	X(SALVAGED, "salvaged") /* of the files: those in lost+found */               \
	X(FAILED, "failed")

#define COUNT_NUMBER(name, key) COUNT_##name,
enum count {
	COUNTS(COUNT_NUMBER) NR_PUBLIC_COUNTS,
	COUNT_UNSYNCED = NR_PUBLIC_COUNTS, /* changes to the stores that wait for the final flush */
	COUNT_LOSSES,			   /* the pass has lost a node */
	COUNT_LEFT_OUT,			   /* by patterns */
	COUNT_COMMITTED_BYTES,		   /* the sizes of the files that have arrived */
	NR_COUNTS,
};
#undef COUNT_NUMBER

/* A request about a pass, with nothing more in its fixed part. */
struct pass_req {
	uint64_t pass;
};

struct join_req {
	uint64_t pass, mover; /* which of the node's movers of that pass: it may leave, and try to come back */
};

struct join_rep {
	uint64_t guide; /* the node to compare its view of outside paths with: see probe.c */
};

struct report_req {
	uint64_t pass, mover, serial, counts[NR_COUNTS];
};

struct throttle_req {
	uint64_t pass, bytes;
};

struct assign_req {
	uint64_t pass, preferred_node;
};

struct stop_req {
	uint64_t pass, stop; /* enum stop */
};

struct phase_req {
	uint64_t pass, phase; /* enum phase */
	uint64_t level;	      /* for PHASE_DIRS */
	uint64_t serial;      /* within the pass, from 1 */
};

struct walk_req {
	uint64_t pass, depth;
	uint64_t nr_above; /* the directories that led here, whose identities precede the batch */
	uint64_t examines; /* the batch has names in the directory at `depth`, and not a directory to walk */
};

struct piece_req {
	uint64_t pass, offset, old_nonce;
};

struct piece_result {
	int32_t err;
	uint32_t step; /* enum piece_step */
};

struct inode_link_req {
	uint64_t pass, ino;
};

/* Names a record of the sync state. */
struct sync_state_req {
	uint64_t kind; /* KEY_TEMP or KEY_PIECE */
	uint64_t dir_hash, name_hash, offset;
};

/* Stored: when a node has led transfers. */
struct turns {
	int64_t since_ns, until_ns; /* from the first to the last; 0 while that runs */
	int64_t latest_begun_ns;
};

struct clear_req {
	uint64_t sources_digest;
	uint64_t options_len; /* of the JSON that precedes the sources */
};

struct unwatch_req {
	uint64_t id;
	uint32_t saw_end, is_owner;
};

/* To the leader of a pass. The comments give the payload, and after the arrow the answer. */
#define LEADER_OPS(X)                                                                                \
	X(100, JOIN, join_req, join_rep, RPC_SLOW)	     /* -> the options as JSON; enum stop */ \
	X(101, REPORT, report_req, nothing, RPC_SLOW)	     /* notes as JSON -> enum stop */        \
	X(102, THROTTLE, throttle_req, number_rep, RPC_SLOW) /* -> nanoseconds to wait */            \
	X(103, ASSIGN, assign_req, nothing, RPC_SLOW)	     /* costs -> a node for each */          \
	X(104, LINKS_CLAIM, pass_req, nothing, RPC_SLOW)     /* these three: see links.c */          \
	X(105, LINKS_GIVE_UP, pass_req, nothing, RPC_SLOW)                                           \
	X(106, LINKS_FIND, pass_req, nothing, RPC_SLOW)                                              \
	X(107, DISCONNECTED, pass_req, nothing, RPC_SLOW) /* rows of struct inode_link */            \
	X(108, RIVALS, pass_req, nothing, RPC_SLOW)	  /* -> enum rivals */                       \
	X(109, UNWATCH, unwatch_req, nothing, RPC_SLOW | RPC_UNHELD)                                 \
	X(114, HAND_IN, pass_req, nothing, RPC_SLOW) /* a batch of an early pass, for the leader to commit */

/* To a node's mover. */
#define MOVER_OPS(X)                                                                                    \
	X(115, SEES, pass_req, nothing, RPC_SLOW) /* -> a bit for each end that it reaches itself */    \
	X(116, STOP_PASS, stop_req, nothing, RPC_SLOW)                                                  \
	X(117, PHASE, phase_req, nothing, RPC_SLOW)                                                     \
	X(118, WALK, walk_req, nothing, RPC_SLOW)		    /* a batch */                       \
	X(119, COPY_BATCH, pass_req, nothing, RPC_SLOW)		    /* a batch */                       \
	X(120, COPY_PIECE, piece_req, piece_result, RPC_SLOW)	    /* a batch */                       \
	X(121, RUN_REQUEST, pass_req, nothing, RPC_SLOW | RPC_BULK) /* see dispatch.c */                \
	X(122, SCAN_ENTRIES, pass_req, nothing, RPC_SLOW)	    /* these three: see inode_scan.h */ \
	X(123, COUNT_ENTRIES, pass_req, nothing, RPC_SLOW)                                              \
	X(124, SCAN_INODES, pass_req, nothing, RPC_SLOW)                                                \
	X(125, INODE_LINK, inode_link_req, nothing, RPC_SLOW) /* -> struct inode_link */

/* To any node. */
#define NODE_OPS(X)                                                                                  \
	X(130, GET_COPIES, nothing, nothing, RPC_SLOW) /* these four: see sync_state.c */            \
	X(131, PUT_COPIES, nothing, nothing, RPC_SLOW)                                               \
	X(132, GET_PROGRESS, sync_state_req, nothing, RPC_SLOW)                                      \
	X(133, PUT_PROGRESS, sync_state_req, nothing, RPC_SLOW)                                      \
	X(134, SYNC_STORE, nothing, nothing, RPC_SLOW)		/* -> a positive errno, or 0 */      \
	X(135, ROLL_CALL, nothing, nothing, RPC_SLOW)		/* waits for movers of old passes */ \
	X(136, NODES_LOST, nothing, nothing, RPC_SLOW)		/* their numbers */                  \
	X(137, TURN, nothing, turns, RPC_SLOW)			/* see transfer/leader.c */          \
	X(138, CLEAR_FAILED_OUTS, clear_req, nothing, RPC_SLOW) /* see transfer/failed_outs.c */     \
	X(139, DISPLACE, nothing, nothing, RPC_SLOW)		/* see displaced.c */

#define TRANSFER_OPS(X) LEADER_OPS(X) MOVER_OPS(X) NODE_OPS(X)

enum {
	TRANSFER_OPS(RPC_OP_NUMBER)
};

/* Before any of them is served. */
void staging_define_ops(void);
void staging_serve(uint32_t op, rpc_handler *handler);
/*
 * As rpc_call(), with two differences. Another node's -EIO becomes -EHOSTDOWN, since EIO is what a file fails with. A
 * call to this node passes rpc_hold(), so that a leader does not take the wait for a pause of its own.
 */
int staging_call(uint32_t node, uint32_t op, struct rpc *call);
/* The same, for what all movers ask. The leader may get it twice, and late: see fs/net/funnel.h. */
int staging_call_leader(uint64_t pass, uint32_t op, struct rpc *call);

/* Which nodes get a call, and who takes their results. Each may be NULL: for all nodes, and for nobody. */
struct staging_round {
	bool (*is_chosen)(void *arg, uint32_t node);
	void (*take)(void *arg, uint32_t node, int result);
	void *arg;
};

/* The same, to many nodes, for a result alone. Each may get it twice, and late: see fs/net/broadcast.h. */
void staging_call_all(uint32_t op, struct rpc call, struct staging_round nodes);

#endif
