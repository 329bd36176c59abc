/*
 * What this node believes of the others. It learns only by calling them or being called, so an idle job is quiet.
 *
 * A node is lost once it has been silent for nearly the job's timeout, or its port refuses. From then on calls to it
 * fail at once, and a probe in the background takes it back when it answers. This node is never lost.
 */
#ifndef STAGEFS_NET_NODES_H
#define STAGEFS_NET_NODES_H

#include <sys/socket.h>

#include "fs/base/list.h"

enum node_state {
	NODE_UP,     /* as far as is known */
	NODE_SILENT, /* stopped or cut off: it may come back with all that it held */
	NODE_DEAD,   /* no daemon is at its address */
};

/* These five do not wait. */
enum node_state node_state(uint32_t node);
static inline bool node_is_lost(uint32_t node)
{
	return node_state(node) != NODE_UP;
}
/* For how long it has been known to be dead; else 0. */
int64_t node_dead_for_ns(uint32_t node);
/* Whether it is lost, or has left a call and a ping unanswered for a tenth of the timeout (at most a second). */
bool node_is_quiet(uint32_t node);
/* Whether the daemon that last greeted this one for it was a stand-in, which takes no data. */
bool node_stands_in(uint32_t node);

/* Whether the node answers. Pings it unless it has just been heard, and so waits for up to the timeout. */
bool node_answers(uint32_t node);
/* The same for several, side by side. Whoever is lost already is not asked. Returns whether all answer. */
bool nodes_answer(const uint32_t *nodes, size_t count);
/* Begins to find that out, and does not wait. */
void node_suspect(uint32_t node);
/* The pause before a node is asked again. If it is lost, that lasts until some node has returned. */
void node_pause(uint32_t node);

/* Takes it for silent now, and fails the calls that wait for it. Does not wait. */
void node_give_up(uint32_t node);

/*
 * Takes the node's daemons of lower epochs for dead, and refuses them from now on. If that means this very daemon, the
 * process ends. Does not wait.
 */
void node_fence(uint32_t node, uint32_t epoch);

/* Each may be NULL, and must not wait: it spawns a fiber for that. */
struct node_hooks {
	void (*lost)(uint32_t node);	  /* again if a silent node turns out to be dead */
	void (*returned)(uint32_t node);  /* after lost(), restarted or not */
	void (*restarted)(uint32_t node); /* a new daemon, which has only its store; before any of its requests */
	struct list link;
};

/* `hooks` stays in use for good. */
void nodes_watch(struct node_hooks *hooks);

/*
 * A daemon tells its own address, from the job's table, to each node that it connects to. So this is only for news
 * that comes another way. Does not wait.
 */
void node_set_address(uint32_t node, const struct sockaddr_storage *address, socklen_t address_len);
/* This daemon replaces one that died in a running job: every node that it greets from now on calls restarted(). */
void nodes_rejoin(void);

#endif
