#include "fs/proto/replicas.h"

#include <stdlib.h>
#include <string.h>

#include "fs/net/broadcast.h"
#include "fs/proto/protocol.h"

#define ASK_WIDTH 64

/* Files, and the nodes that are to hear of them. */
struct replica_notice {
	uint32_t op;
	struct number_rep req;
	struct replica_id *ids;
	size_t count;
	uint8_t *chosen;
	uint64_t *bytes;
};

static int tell_chosen(void *arg, size_t node)
{
	struct replica_notice *notice = arg;
	struct number_rep rep = { 0 };
	struct rpc call = { .req = &notice->req, .rep = &rep, .in = notice->ids };

	call.in_len = notice->count * sizeof(*notice->ids);
	if (notice->chosen[node] && !rpc_call((uint32_t)node, notice->op, &call) && notice->bytes)
		notice->bytes[node] += rep.value;
	return 0;
}

static int by_ino(const void *a, const void *b)
{
	uint64_t left = ((const struct replica_id *)a)->ino, right = ((const struct replica_id *)b)->ino;

	return (left > right) - (left < right);
}

/* Takes the next run of the errand's files that have one home, until there is none. */
static int tell_homes(void *arg, size_t unused)
{
	struct replica_notice *rest = arg;
	uint8_t *chosen = rest->chosen ? xmalloc(job.nr_nodes) : NULL;

	(void)unused;
	while (rest->count) {
		const uint32_t home = ino_home(rest->ids->ino);
		struct rpc call = { .req = &rest->req, .in = rest->ids, .out = chosen };

		call.out_cap = chosen ? job.nr_nodes : 0;
		for (size_t i = 0; i < REPLICA_IDS_PER_CALL && rest->count && ino_home(rest->ids->ino) == home; i++) {
			call.in_len += sizeof(*rest->ids);
			rest->ids++;
			rest->count--;
		}
		if (!rpc_call(home_node(home), rest->op, &call))
			for (size_t node = 0; chosen && node < call.out_len; node++)
				rest->chosen[node] |= chosen[node];
	}
	free(chosen);
	return 0;
}

static void ask_homes(struct replica_notice notice)
{
	const size_t width = MIN(MIN(notice.count, job.nr_nodes), ASK_WIDTH);

	if (!width)
		return;
	qsort(notice.ids, notice.count, sizeof(*notice.ids), by_ino);
	fiber_each(width, width, tell_homes, &notice);
}

void replicas_announce(struct replica_id *ids, size_t count, uint32_t holder)
{
	ask_homes((struct replica_notice){ .op = OP_REPLICAS_ANNOUNCE, .req = { holder }, .ids = ids, .count = count });
}

void replicas_where(struct replica_id *ids, size_t count, uint64_t *bytes)
{
	for (size_t at = 0; at < count; at += REPLICA_IDS_PER_CALL) {
		struct replica_notice notice = { .op = OP_REPLICAS_HOLDERS, .ids = ids + at, .bytes = bytes };

		notice.count = MIN(count - at, REPLICA_IDS_PER_CALL);
		notice.chosen = xcalloc(job.nr_nodes, 1);
		ask_homes(notice);
		notice.op = OP_REPLICAS_HELD;
		fiber_each(job.nr_nodes, ASK_WIDTH, tell_chosen, &notice);
		free(notice.chosen);
	}
}

void replicas_withdraw(struct replica_id *ids, size_t count, uint8_t *chosen)
{
	struct replica_notice notice = { .op = OP_REPLICAS_WITHDRAW, .ids = ids, .count = count };
	struct broadcast broadcast;

	notice.chosen = chosen;
	if (memchr(chosen, 0, job.nr_nodes)) {
		fiber_each(job.nr_nodes, ASK_WIDTH, tell_chosen, &notice);
		return;
	}
	broadcast = broadcast_begin();
	broadcast_call(&broadcast, &(struct broadcast_call){ .op = notice.op,
							     .req = &notice.req,
							     .in = ids,
							     .in_len = count * sizeof(*ids),
							     .end = job.nr_nodes });
	broadcast_end(&broadcast);
}
