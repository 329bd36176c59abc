/* What staging on one node says to staging on another. A change here raises PROTOCOL_VERSION. */
#ifndef STAGEFS_STAGING_COPY_MESSAGE_H
#define STAGEFS_STAGING_COPY_MESSAGE_H

#include "fs/base/util.h"

/*
 * Node 0 leads the job's transfers, and another stands in while it is lost. A transfer's ID tells its leader. Messages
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

enum message_kind {
	/* To the leader */
	MSG_JOIN,    /* -> the transfer's options, as JSON */
	MSG_REPORT,  /* counts, then notes as JSON -> enum stop */
	MSG_TAKE,    /* args: bytes -> nanoseconds to wait before moving them */
	MSG_ASSIGN,  /* args: the preferred node; costs -> nodes */
	MSG_LINKS,   /* see links.c */
	MSG_REMAINS, /* a row of struct inode_link */
	MSG_RIVALS,  /* -> enum rivals */
	/* To a node's mover of a transfer */
	MSG_SEES,   /* args: enum end -> whether the node sees those paths itself */
	MSG_STOP,   /* args: enum stop */
	MSG_PHASE,  /* args: enum phase, its argument -> its result */
	MSG_WALK,   /* args: the batch's length, depth; a batch, then the directories above */
	MSG_COPY,   /* a batch */
	MSG_PIECE,  /* see piece.c */
	MSG_CENSUS, /* see inode_scan.h */
	/* To any node */
	MSG_GUEST,  /* a request for that node's worker */
	MSG_LEDGER, /* see sync_state.c */
	MSG_SYNC,
	MSG_ROLL, /* answered once the node has left every pass that is over */
	MSG_LOST, /* the numbers of nodes that the leader has lost */
	MSG_TURN, /* see leader.c */
	MSG_PAY,  /* see failed_outs.c */
	NR_MESSAGE_KINDS,
};

struct message {
	uint32_t kind;
	uint32_t from; /* set for the handler */
	uint64_t transfer;
	uint64_t args[4];
	const void *body; /* not aligned */
	size_t len;
	void *out; /* likewise */
	size_t out_cap, out_len;
};

/* Returns 0, a positive result or -errno. */
typedef int message_handler(struct message *message);

void message_serve(enum message_kind kind, message_handler *handler);
int message_send(uint32_t node, struct message *message);
/* In a handler: appends to the answer. Returns -EMSGSIZE if the sender left no room. */
int message_answer(struct message *message, const void *data, size_t len);

#endif
