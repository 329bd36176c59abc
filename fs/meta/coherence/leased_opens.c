#include "fs/meta/coherence/leased_opens.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"
#include "fs/meta/coherence/term.h"
#include "fs/net/broadcast.h"

#define LOOK_NS (10 * NS_PER_MS)

struct holder {
	uint32_t node;
	int64_t reported_ns;	/* it has reported all the opens that it had then */
	struct list suspicions; /* the oldest first */
	bool is_asked;
};

struct suspicion {
	struct list link;
	struct file *file;
	int64_t since_ns;
};

static struct holder *holders; /* by number */

static void presume_open(struct file *file, uint32_t node)
{
	struct inode inode;

	if (node_state(node) == NODE_DEAD || inode_get(file->ino, &inode) || !S_ISREG(inode.attr.mode))
		return;
	file_add_opener(file, node);
	file->was_read = true;
	session_suspend(node);
}

/* Any node may have borrowed from a relay. Returns whether all have reported. */
static bool ask_for_reports(uint32_t holder, struct broadcast *broadcast, struct broadcast_call *call)
{
	bool have_all = true;

	call->first = holder_is_relay(holder) ? 0 : holder;
	call->end = holder_is_relay(holder) ? job.nr_nodes : holder + 1;
	for (uint32_t node = call->first; node < call->end; node++)
		broadcast->nodes[node].lost = node_is_lost(node);
	broadcast_call(broadcast, call);
	for (uint32_t node = call->first; node < call->end; node++)
		have_all &= !broadcast->nodes[node].result;
	return have_all;
}

static void clear_up(void *arg)
{
	struct holder *holder = arg;
	const struct number_rep home = { job.self };
	struct broadcast_call call = { .op = OP_REPORT_OPENS, .req = &home };
	struct broadcast broadcast = broadcast_begin();

	while (!list_empty(&holder->suspicions)) {
		const int64_t asked_ns = monotonic_ns();
		const bool have_all = ask_for_reports(holder->node, &broadcast, &call);

		if (have_all)
			holder->reported_ns = asked_ns;
		list_for_each(suspicion, &holder->suspicions, struct suspicion, link) {
			if (suspicion->since_ns > asked_ns)
				break;
			for (uint32_t node = call.first; !have_all && node < call.end; node++)
				if (broadcast.nodes[node].result)
					presume_open(suspicion->file, node);
			file_put(suspicion->file);
			list_remove_first(&holder->suspicions);
			free(suspicion);
		}
	}
	broadcast_end(&broadcast);
	holder->is_asked = false;
}

/* A holder that has answered no recall may have been stopped before it could report an open. */
static void suspect(uint64_t ino, uint32_t node, int64_t until_ns)
{
	struct suspicion *suspicion;
	struct inode inode;

	if (node == job.self || holders[node].reported_ns >= until_ns)
		return;
	if (holder_is_relay(node) && !inode_get(ino, &inode) && !S_ISREG(inode.attr.mode))
		return;
	suspicion = xmalloc(sizeof(*suspicion));
	*suspicion = (struct suspicion){ .file = file_get(ino), .since_ns = monotonic_ns() };
	list_append(&holders[node].suspicions, &suspicion->link);
	if (!holders[node].is_asked)
		fiber_spawn(clear_up, &holders[node]);
	holders[node].is_asked = true;
}

static bool is_suspected(const struct file *file, const struct holder *holder)
{
	list_for_each(suspicion, &holder->suspicions, struct suspicion, link)
		if (suspicion->file == file)
			return true;
	return false;
}

void leased_opens_await(const struct file *file)
{
	for (uint32_t node = 0; node < nr_holder_numbers(); node++)
		while (is_suspected(file, &holders[node]))
			fiber_sleep(LOOK_NS);
}

/* The change that is recalling the lease may hold the mutex. It must find the open, whatever the session's state. */
static int serve_report(struct rpc *call)
{
	struct file *file = file_get(((const struct ino_req *)call->req)->ino);

	file_add_opener(file, call->from)->by_kernel = true;
	file->was_read = true;
	pages_watch(file, call->from);
	file_put(file);
	return session_admit(call->from);
}

void leased_opens_serve(void)
{
	holders = xcalloc(nr_holder_numbers(), sizeof(*holders));
	for (uint32_t node = 0; node < nr_holder_numbers(); node++)
		holders[node].node = node;
	lease_on_unanswered(suspect);
	rpc_serve(OP_REPORT_OPEN, serve_report);
}
