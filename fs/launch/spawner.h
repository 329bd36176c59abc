/*
 * Launches stagefsd on many hosts, and gives it orders over the launchers' pipes (see startup.h).
 *
 * A spawner runs a bounded number of launchers. With more nodes than that, each launcher starts a hub, which leads a
 * spawner of its own: it gets one order a round for all of its nodes, and gives one answer. Callers see only the
 * members.
 */
#ifndef STAGEFS_LAUNCH_SPAWNER_H
#define STAGEFS_LAUNCH_SPAWNER_H

#include "fs/launch/types.h"

/* The caller then sets each member's node, host and `launched`. From here on SIGINT, SIGTERM and SIGHUP end a round. */
void spawner_init(struct spawner *spawner, size_t count, int64_t timeout_ns, size_t fan_out);
/*
 * Runs a launcher without {host}, which is to start one process on each of `hosts`, and gives members their tickets.
 * If that fails, it returns as spawner_await() does, with a member refused.
 */
int spawner_gather(struct spawner *spawner, const struct launch *launch, const json_t *hosts);
/* Starts all side by side; `launch` lacks the host and the argument. Then as spawner_await(), for their greetings. */
int spawner_launch(struct spawner *spawner, const struct launch *launch);

/* Each takes over the reference. A member gets what all are told, together with what it alone is told. */
void spawner_tell(struct spawned_node *member, json_t *order);
void spawner_tell_all(struct spawner *spawner, json_t *order);
/* Waits until all have answered, or none has for the time limit. Returns 0 if all are ready; else -EIO or -EINTR. */
int spawner_await(struct spawner *spawner);
/* Later rounds leave it out, and do not fail for it. One that has failed keeps its state, and loses its launcher. */
void spawner_drop(struct spawned_node *member);

/* The process here that lasts as long as the member's daemon. */
pid_t member_launcher_pid(const struct spawner *spawner, const struct spawned_node *member);
/* Lets go of the launchers, which run on. */
void spawner_release(struct spawner *spawner);
/* Gives `order`, unless it is NULL, to daemons that can still hear it; waits for their exit; and kills what is left. */
void spawner_end(struct spawner *spawner, json_t *order);

/* After spawner_end(): the member that best explains a failure, or NULL; and how many failed. */
const struct spawned_node *spawner_worst_failure(const struct spawner *spawner, size_t *nr_failed);
/* Why a member has failed, in words for the user, without its name. The caller frees it. */
char *member_failure(const struct spawner *spawner, const struct spawned_node *member);
void spawner_free(struct spawner *spawner);

/* The whole of a run of `stagefsd` as a hub, on standard input and output. Returns the exit status. */
int hub_main(void);

#endif
