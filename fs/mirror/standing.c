#include "fs/mirror/standing.h"

#include "fs/cluster/job.h"
#include "fs/loop/loop.h"
#include "fs/mirror/editions.h"
#include "fs/net/gate.h"
#include "fs/net/rpc.h"

#define LEASE_NS MIN(job.timeout_ns / 4, NS_PER_S)
/* The witnesses are asked only if the partner takes longer. */
#define HEAD_START_NS (LEASE_NS / 8)
/* No command gives a node up that has been silent for less. */
#define LEAST_SILENCE_NS MIN(job.timeout_ns, 2 * NS_PER_S)

static struct {
	struct voucher {
		uint32_t node;
		bool is_asked;
	} vouchers[1 + MAX_WITNESSES];
	size_t count;
	int64_t until_ns;
	bool is_in_doubt;	     /* one of them has fallen silent since the last answer */
	int64_t vouched_ns, lost_ns; /* when the latest that has answered was asked, and when one was last lost */
	struct timer head_start, beat;
	struct waitq answered;
} standing;

static void ping(void *arg)
{
	struct voucher *voucher = arg;
	const int64_t asked_ns = monotonic_ns();

	if (!rpc_ask(voucher->node, OP_PING, NULL, NULL)) {
		standing.until_ns = MAX(standing.until_ns, asked_ns + LEASE_NS);
		standing.vouched_ns = MAX(standing.vouched_ns, asked_ns);
		standing.is_in_doubt = false;
	}
	voucher->is_asked = false;
	waitq_wake_all(&standing.answered);
}

static void ask(struct voucher *voucher)
{
	if (voucher->is_asked || node_is_lost(voucher->node))
		return;
	voucher->is_asked = true;
	fiber_spawn(ping, voucher);
}

static void ask_witnesses(struct timer *timer)
{
	(void)timer;
	for (size_t i = 1; i < standing.count && standing.until_ns - monotonic_ns() < LEASE_NS / 2; i++)
		ask(&standing.vouchers[i]);
}

static void renew(void)
{
	ask(standing.vouchers);
	if (node_is_quiet(standing.vouchers->node))
		ask_witnesses(NULL);
	else if (!timer_is_set(&standing.head_start))
		timer_set(&standing.head_start, monotonic_ns() + HEAD_START_NS, ask_witnesses);
}

static size_t count_vouchers(enum node_state state)
{
	size_t count = 0;

	for (size_t i = 0; i < standing.count; i++)
		count += node_state(standing.vouchers[i].node) == state;
	return count;
}

/* Without it, a node that no program uses could not tell later whether it has been stopped or cut off. */
static void beat(struct timer *timer)
{
	if (standing.until_ns - monotonic_ns() < LEASE_NS / 2)
		renew();
	timer_set(timer, monotonic_ns() + LEASE_NS / 4, beat);
}

/* The dead give nobody up. But they may have done so before, if either side was silent. */
static bool may_be_given_up(void)
{
	return standing.is_in_doubt || count_vouchers(NODE_SILENT) ||
	       standing.lost_ns - standing.vouched_ns >= LEAST_SILENCE_NS;
}

static int confirm(void)
{
	const int64_t now_ns = monotonic_ns();

	if (standing.until_ns - now_ns < LEASE_NS / 2)
		renew();
	while (now_ns >= standing.until_ns && count_vouchers(NODE_UP)) {
		renew();
		waitq_wait(&standing.answered, monotonic_ns() + HEAD_START_NS);
	}
	return now_ns >= standing.until_ns && may_be_given_up() ? -EIO : 0;
}

static void on_lost(uint32_t node)
{
	for (size_t i = 0; i < standing.count; i++)
		if (standing.vouchers[i].node == node)
			standing.lost_ns = monotonic_ns();
	standing.is_in_doubt |= count_vouchers(NODE_SILENT) != 0;
}

void standing_start(void)
{
	static struct node_hooks hooks = { .lost = on_lost };
	uint32_t nodes[1 + MAX_WITNESSES] = { partner_of(job.self, job.nr_nodes) };

	standing.count = 1 + witnesses_of(job.self, job.nr_nodes, nodes + 1);
	for (size_t i = 0; i < standing.count; i++)
		standing.vouchers[i].node = nodes[i];
	nodes_watch(&hooks);
	gate.confirm = confirm;
	standing.vouched_ns = monotonic_ns();
	timer_set(&standing.beat, monotonic_ns() + LEASE_NS / 4, beat);
}

void standing_stop(void)
{
	timer_cancel(&standing.beat);
}
