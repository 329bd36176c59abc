/* Another node, its connections, and the watch on its silence. For rpc.c. */
#ifndef STAGEFS_NET_PEER_H
#define STAGEFS_NET_PEER_H

#include "fs/net/conn.h"
#include "fs/net/nodes.h"

struct channel {
	struct peer *peer;
	struct conn *conn;     /* ours, once it has been greeted */
	struct conn *incoming; /* the node's latest */
	bool dialling;
	bool connecting; /* the fiber that dials is in a try */
	bool overdue;	 /* a call has waited for it in vain */
	bool pinging;
	bool used;		  /* since idle connections were last closed */
	unsigned int stuck_ticks; /* in which calls waited on it, and only the other channel was heard */
};

struct peer {
	uint32_t node;
	enum node_state state;
	uint64_t boot;		    /* names its daemon; 0 before the first greeting */
	struct channel channels[2]; /* the second is for bulk data */
	struct list calls;
	unsigned int nr_connecting; /* calls that wait for a connection */
	struct waitq changed, probe_wanted;
	struct timer tick;
	unsigned int silent_ticks, nr_moves;
	bool pinging, stands_in;
	int64_t heard_ns, awaited_ns, lost_ns;
	/* Its clock showed at least `clock_ms` at our `clock_read_ns`. */
	uint32_t clock_ms;
	int64_t clock_read_ns;
};

/* A call that has been sent. */
struct peer_call {
	struct list link; /* in peer.calls */
	struct conn *conn;
	uint32_t op;
	unsigned int ticks;
	bool may_be_slow;
};

/* The calls by which peers are kept in touch with. All wait. */
struct peer_calls {
	/* Returns a connection over which the nodes have greeted each other, or NULL with errno set. */
	struct conn *(*connect)(struct peer *peer, bool bulk, int64_t deadline_ns);
	int (*ping)(uint32_t node, struct number_rep *bulk_is_arriving);
	void (*ping_over)(struct peer *peer, struct conn *conn);
};

void peers_start(struct peer_calls calls);
struct peer *peer_of(uint32_t node);
/* A connection that the caller puts, or NULL if the node is lost. Waits. */
struct conn *peer_connection(struct peer *peer, bool bulk);
void peer_add_call(struct peer *peer, struct peer_call *call);
/* The time, on the node's own clock, before which no call that is sent now will be given up. */
uint32_t peer_patient_until_ms(const struct peer *peer);
/* The node has sent something just now. */
void peer_heard(struct peer *peer, int64_t now_ns);

void peer_describe_self(const struct peer *to, struct hello_req *hello, bool bulk);
/* Takes in what the node says of itself, over its connection `incoming`, or in a reply (NULL). -ESTALE: it is fenced.
 */
int peer_greeted(struct peer *peer, const struct hello_req *hello, struct conn *incoming);
void peer_incoming_closed(struct conn *conn);
/* For a ping's reply: whether bytes have come on the node's bulk connection since the last, or we hold them back. */
bool peer_bulk_is_arriving(struct peer *peer);

#endif
