/*
 * The daemon's commands. stagectl sends them over the control socket, and other nodes through OP_CONTROL; one handler
 * serves both. Each request runs in a fiber of its own, and may wait for as long as it needs.
 */
#ifndef STAGEFS_CONTROL_SERVER_H
#define STAGEFS_CONTROL_SERVER_H

#include "fs/control/json.h"
#include "fs/loop/loop.h"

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

/* Whether the call came over the control socket. Only then does the reply not cross the network in the clear. */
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

/* The rest is for the daemon's main. Binds the socket called `name` (see names.h), and serves it and OP_CONTROL. */
int control_start(const char *name, struct reason *why);
/* In a handler: calls fn() once the reply is on its way to stagectl, or the client has gone. */
void control_after_reply(struct control_call *call, void (*fn)(void));

#endif
