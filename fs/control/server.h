/*
 * The daemon's commands. stagectl sends them over the control socket, and other nodes through OP_CONTROL; one handler
 * serves both. Each request runs in a fiber of its own, and may wait for as long as it needs.
 */
#ifndef STAGEFS_CONTROL_SERVER_H
#define STAGEFS_CONTROL_SERVER_H

#include "fs/control/json.h"
#include "fs/loop/loop.h"
#include "fs/net/broadcast.h"

struct control_call;

/*
 * `args` and `reply` are objects, borrowed until the handler returns; it fills `reply` in. Returns 0, or -errno, best
 * through control_fail(): without a message of the handler's own, the caller gets strerror's.
 */
typedef int control_handler(struct control_call *call, json_t *args, json_t *reply);

/* Before rpc_start(). `name` is kept, not copied. */
void control_serve(const char *name, control_handler *handler);

/* Records why the call failed, in words for the user, and returns `err`. */
int control_fail(struct control_call *call, int err, const char *format, ...) __attribute__((format(printf, 3, 4)));

/*
 * Sends an event to stagectl ahead of the reply, and takes over the reference. May wait. Returns -EPIPE once the client
 * has gone. In a call from a node, events are dropped.
 */
int control_event(struct control_call *call, json_t *event);

/* Whether the call came over the control socket. If not, the reply may cross the network unencrypted. */
bool control_is_local(const struct control_call *call);
/* Whether the client has exited or hung up. Never true of a call from a node. */
bool control_client_gone(const struct control_call *call);
/* As waitq_wait(), but returns -EPIPE as soon as the client has gone. That wakes the queue's other waiters too. */
int control_wait(struct control_call *call, struct waitq *queue, int64_t deadline_ns);

/*
 * Runs a command on a node, which may be this one. `args` is borrowed, and may be NULL. On success the caller owns
 * *reply, unless `reply` is NULL. `why` may be NULL too. -EHOSTDOWN says that the node did not answer. Arguments and
 * reply each take at most RPC_MAX_PAYLOAD as text (-EMSGSIZE).
 */
int control_ask(uint32_t node, const char *name, json_t *args, json_t **reply, struct reason *why);
/* The same, for a question that every node has for that one: see fs/net/funnel.h. */
int control_ask_as_all_do(uint32_t node, const char *name, json_t **reply, struct reason *why);

/* A series of commands to the job's nodes, over a broadcast. A node that fails to answer once is not asked again. */
struct control_group {
	struct broadcast net;
	json_t **replies; /* by node, to the last command; NULL if it failed */
	uint32_t nr_lost;
	json_t *errors; /* of all commands, from nodes that did answer: json_bytes(), each with its node's name */
};

struct control_group control_group_begin(void);
/* These wait. `args` is borrowed, and may be NULL. A node may get a command twice. */
void control_ask_one(struct control_group *group, uint32_t node, const char *name, json_t *args);
void control_ask_range(struct control_group *group, uint32_t first, uint32_t end, const char *name, json_t *args);
void control_ask_all(struct control_group *group, const char *name, json_t *args);
/* For a command after which a node relays nothing any more. */
void control_ask_leaves_first(struct control_group *group, const char *name, json_t *args);
void control_group_end(struct control_group *group);

/* The rest is for the daemon's main. Serves OP_CONTROL, and the socket `name` (names.h) unless that is NULL. */
int control_start(const char *name, struct reason *why);
/* In a handler: calls fn() once the reply is on its way to stagectl, or the client has gone. */
void control_after_reply(struct control_call *call, void (*fn)(void));

#endif
