#include "fs/meta/coherence/leased_opens.h"

#include <stdlib.h>
#include <sys/stat.h>

#include "fs/meta/coherence/lease.h"
#include "fs/meta/coherence/pages.h"
#include "fs/meta/coherence/session.h"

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

static struct holder *holders; /* by node */

static void presume_open(struct file *file, uint32_t node)
{
	struct inode inode;

	if (node_state(node) == NODE_DEAD || inode_get(file->ino, &inode) || !S_ISREG(inode.attr.mode))
		return;
	file_add_opener(file, node);
	file->was_read = true;
	session_suspend(node);
}

static void clear_up(void *arg)
{
	struct holder *holder = arg;

	while (!list_empty(&holder->suspicions)) {
		const int64_t asked_ns = monotonic_ns();
		const int err = node_is_lost(holder->node) ? -EIO : rpc_ask(holder->node, OP_REPORT_OPENS, NULL, NULL);

		if (!err)
			holder->reported_ns = asked_ns;
		list_for_each(suspicion, &holder->suspicions, struct suspicion, link) {
			if (!err && suspicion->since_ns > asked_ns)
				break;
			if (err)
				presume_open(suspicion->file, holder->node);
			file_put(suspicion->file);
			list_remove_first(&holder->suspicions);
			free(suspicion);
		}
	}
	holder->is_asked = false;
}

/* A holder that has answered no recall may have been stopped before it could report an open. */
static void suspect(uint64_t ino, uint32_t node, int64_t until_ns)
{
	struct suspicion *suspicion;

	if (node == job.self || holders[node].reported_ns >= until_ns)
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
	for (uint32_t node = 0; node < job.nr_nodes; node++)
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
	holders = xcalloc(job.nr_nodes, sizeof(*holders));
	for (uint32_t node = 0; node < job.nr_nodes; node++)
		holders[node].node = node;
	lease_on_unanswered(suspect);
	rpc_serve(OP_REPORT_OPEN, serve_report);
}
