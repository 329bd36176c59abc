/*
 * A packet holds up to a chunk's worth of data. Its root sends it once, and each node passes it on while it stores it:
 * along a chain, which forks in two wherever much of it is left. Packets take the nodes in different orders, so every
 * link carries each byte about once. The node that was asked comes last, since it may be feeding the others already.
 * Whoever finds the next node lost sends to the one after it.
 *
 * A node holds a packet until all behind it have answered. So that memory does not grow with the job, the leader lets
 * only so many be under way: the root asks for a TURN, and within that call the leader has it SEND.
 */
#include "staging/prefetch/relay.h"

#include <stdlib.h>
#include <string.h>

#include "fs/loop/buffer.h"
#include "staging/prefetch/replica_source.h"

#define PACKETS_IN_JOB 48
#define LONGEST_CHAIN 16
#define NR_ORDERS 16
#define KNOWN_TRANSFERS 16

#define RELAY_OPS(X)                                 \
	X(200, RELAY_TURN, relay_req, relay_rep, 0)  \
	X(201, RELAY_SEND, relay_req, relay_rep, 0)  \
	X(202, RELAY_OFFER, relay_req, relay_rep, 0) \
	X(203, RELAY_DATA, relay_req, relay_rep, RPC_BULK | RPC_NESTS)

enum {
	RELAY_OPS(RPC_OP_NUMBER)
};

/* On its way through this node. The payload is the segments, and for OP_RELAY_DATA their bytes. */
struct packet {
	struct relay_req req;
	const struct relay_segment *segments;
	size_t len;
	struct relay_rep *trouble;
	uint8_t *lacking; /* OP_RELAY_OFFER: a byte for each segment */
};

struct sending {
	const struct mover *mover;
	const struct relay_segment *rest;
	size_t count;
	struct relay_rep *trouble;
};

static struct semaphore turns = { .free = PACKETS_IN_JOB };

/* When the transfer first reached this node. Its own replicas never push each other out. */
static int64_t began_ns(uint64_t transfer)
{
	static struct {
		uint64_t transfer;
		int64_t ns;
	} known[KNOWN_TRANSFERS];
	static size_t next;

	for (size_t i = 0; i < KNOWN_TRANSFERS; i++)
		if (known[i].ns && known[i].transfer == transfer)
			return known[i].ns;
	next = (next + 1) % KNOWN_TRANSFERS;
	known[next].transfer = transfer;
	return known[next].ns = monotonic_ns();
}

static void add_trouble(struct relay_rep *all, const struct relay_rep *more)
{
	all->full = MAX(all->full, more->full);
	all->failing = MAX(all->failing, more->failing);
	all->lost = MAX(all->lost, more->lost);
}

static uint32_t node_at(const struct relay_req *req, uint32_t position)
{
	const uint32_t low = MIN(req->root, req->last), high = MAX(req->root, req->last);
	const uint32_t between = job.nr_nodes - (low == high ? 1 : 2);
	uint32_t node;

	if (position >= between)
		return req->last;
	node = (position + req->turn % between) % between;
	node += node >= low;
	return node + (low != high && node >= high);
}

static void pass_on(const struct packet *packet, uint32_t first, uint32_t count)
{
	uint8_t lacking[PACKET_MOST_SEGMENTS];
	struct relay_req req = packet->req;
	struct relay_rep rep;
	struct rpc call = { .req = &req, .rep = &rep, .in = packet->segments, .in_len = packet->len, .out = lacking };

	call.out_cap = packet->lacking ? req.nr_segments : 0;
	for (req.first = first + 1, req.count = count; req.count--; req.first++) {
		const uint32_t node = node_at(&req, req.first - 1);

		if (!rpc_call(node, packet->lacking ? OP_RELAY_OFFER : OP_RELAY_DATA, &call)) {
			add_trouble(packet->trouble, &rep);
			for (size_t i = 0; packet->lacking && i < call.out_len; i++)
				packet->lacking[i] |= lacking[i];
			return;
		}
		packet->trouble->lost = node + 1;
	}
}

static void take(const struct packet *packet)
{
	const int64_t since_ns = began_ns(packet->req.transfer);
	const char *data = (const char *)(packet->segments + packet->req.nr_segments);

	for (size_t i = 0; i < packet->req.nr_segments; i++) {
		const struct relay_segment *segment = &packet->segments[i];
		const struct replica_chunk chunk = { segment->chunk, data, segment->len, segment->sparse };
		int err = 0;

		if (packet->lacking) {
			packet->lacking[i] |= !replica_keep(&segment->id, segment->chunk) && segment->owner != job.self;
			continue;
		}
		if (segment->len && segment->owner != job.self)
			err = replica_put(&segment->id, &chunk, since_ns);
		/* With a backing directory, clean data can make way. */
		if (err == -ENOSPC && !replicas_shed_since(since_ns) && reclaim_make(NO_VOLUME, segment->len) > 0)
			err = replica_put(&segment->id, &chunk, since_ns);
		if (err)
			*(err == -ENOSPC ? &packet->trouble->full : &packet->trouble->failing) = job.self + 1;
		data += segment->len;
	}
	if (replicas_shed_since(since_ns))
		packet->trouble->full = job.self + 1;
}

static int do_part(void *arg, size_t part)
{
	const struct packet *packet = arg;
	const struct relay_req *req = &packet->req;
	const uint32_t fork = req->count > LONGEST_CHAIN && req->root != job.self ? req->count / 2 : req->count;

	if (part == 0)
		pass_on(packet, req->first, fork);
	else if (part == 1)
		pass_on(packet, req->first + fork, req->count - fork);
	else
		take(packet);
	return 0;
}

static int handle(struct packet *packet)
{
	return fiber_each(3, 3, do_part, packet);
}

static struct relay_req from_here(const struct mover *mover, size_t nr_segments)
{
	static uint32_t order;

	order = (order + 1) % NR_ORDERS;
	return (struct relay_req){ .transfer = mover->id,

				   .nr_segments = (uint32_t)nr_segments,
				   .root = job.self,
				   .last = mover->options.origin,
				   .turn = job.self + order * (job.nr_nodes / NR_ORDERS + 1),
				   .count = job.nr_nodes - 1 };
}

/* The bytes of the request's segments, or -EPROTO. */
static int64_t check(const struct rpc *call)
{
	const struct relay_req *req = call->req;
	const struct relay_segment *segments = call->in;
	int64_t bytes = 0;

	if (req->nr_segments > MIN(PACKET_MOST_SEGMENTS, call->in_len / sizeof(*segments)) ||
	    req->root >= job.nr_nodes || req->last >= job.nr_nodes || (uint64_t)req->first + req->count >= job.nr_nodes)
		return -EPROTO;
	for (size_t i = 0; i < req->nr_segments; i++) {
		if (segments[i].len > CHUNK_BYTES || segments[i].chunk >= FILE_MAX_CHUNKS)
			return -EPROTO;
		bytes += segments[i].len;
	}
	return bytes;
}

static int serve_packet(struct rpc *call, bool is_offer)
{
	const struct relay_req *req = call->req;
	const int64_t bytes = check(call);
	struct packet packet = { *req, call->in, call->in_len, call->rep, NULL };

	if (bytes < 0 || (is_offer ? !req->nr_segments || call->out_cap < req->nr_segments
				   : call->in_len != req->nr_segments * sizeof(struct relay_segment) + (size_t)bytes))
		return -EPROTO;
	if (is_offer) {
		call->out_len = req->nr_segments;
		packet.lacking = memset(call->out, 0, call->out_len);
	}
	return handle(&packet);
}

static int serve_offer(struct rpc *call)
{
	return serve_packet(call, true);
}

static int serve_data(struct rpc *call)
{
	return serve_packet(call, false);
}

/* A segment that cannot be read stays in the packet, empty. One that has changed or gone needs no replicas any more. */
static size_t load(struct relay_segment *segments, size_t count, struct relay_rep *trouble)
{
	char *data = (char *)(segments + count);

	for (struct relay_segment *segment = segments; segment < segments + count; segment++) {
		int err = replica_source_read(&segment->id, segment->chunk, data, segment->len);

		if (err && err != -EBUSY && err != -ESTALE)
			trouble->failing = (segment->owner == NO_NODE ? job.self : segment->owner) + 1;
		segment->len = err ? 0 : segment->len;
		data += segment->len;
	}
	return (size_t)(data - (char *)segments);
}

static int serve_send(struct rpc *call)
{
	const struct relay_req *req = call->req;
	const int64_t bytes = check(call);
	const size_t head_len = req->nr_segments * sizeof(struct relay_segment);
	struct mover *mover = bytes < 0 || bytes > (int64_t)CHUNK_BYTES ? NULL : mover_find(req->transfer);
	struct packet packet = { .trouble = call->rep };
	struct relay_segment *segments;

	if (!mover)
		return -EPROTO;
	if (!mover->stop) {
		packet.req = from_here(mover, req->nr_segments);
		packet.segments = segments = memcpy(buffer_get(head_len + (size_t)bytes), call->in, head_len);
		packet.len = load(segments, req->nr_segments, packet.trouble);
		handle(&packet);
		buffer_put(segments, head_len + (size_t)bytes);
	}
	mover_put(mover);
	return 0;
}

static int serve_turn(struct rpc *call)
{
	int err;

	semaphore_down(&turns);
	err = rpc_call(call->from, OP_RELAY_SEND,
		       &(struct rpc){ .req = call->req, .rep = call->rep, .in = call->in, .in_len = call->in_len });
	semaphore_up(&turns);
	return err;
}

size_t relay_offer(const struct mover *mover, struct relay_segment *segments, size_t count, struct relay_rep *trouble)
{
	uint8_t lacking[PACKET_MOST_SEGMENTS] = { 0 };
	size_t kept = 0;

	handle(&(struct packet){ from_here(mover, count), segments, count * sizeof(*segments), trouble, lacking });
	for (size_t i = 0; i < count; i++)
		if (lacking[i])
			segments[kept++] = segments[i];
	return kept;
}

static int send_some(void *arg, size_t unused)
{
	struct sending *sending = arg;

	(void)unused;
	while (sending->count && !sending->mover->stop) {
		struct relay_req req = { .transfer = sending->mover->id };
		struct relay_rep rep;
		struct rpc call = { .req = &req, .rep = &rep, .in = sending->rest };

		for (size_t bytes = 0; sending->count && (bytes += sending->rest->len) <= CHUNK_BYTES;
		     sending->count--) {
			req.nr_segments++;
			sending->rest++;
		}
		call.in_len = req.nr_segments * sizeof(struct relay_segment);
		if (rpc_call(LEADER, OP_RELAY_TURN, &call))
			rep = (struct relay_rep){ .lost = LEADER + 1 };
		add_trouble(sending->trouble, &rep);
	}
	return 0;
}

void relay_data(const struct mover *mover, const struct relay_segment *segments, size_t count,
		struct relay_rep *trouble)
{
	const size_t width = MIN(count, PACKETS_IN_JOB);

	if (count)
		fiber_each(width, width, send_some, &(struct sending){ mover, segments, count, trouble });
}

void relay_serve(void)
{
	static const struct rpc_op ops[] = { RELAY_OPS(RPC_OP_ROW) };

	rpc_define(ops, ARRAY_SIZE(ops));
	rpc_serve(OP_RELAY_TURN, serve_turn);
	rpc_serve(OP_RELAY_SEND, serve_send);
	rpc_serve(OP_RELAY_OFFER, serve_offer);
	rpc_serve(OP_RELAY_DATA, serve_data);
}
