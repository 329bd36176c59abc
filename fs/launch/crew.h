/*
 * Daemons that have been launched, while they still take orders over their launchers' pipes (see startup.h).
 *
 * A crew runs a bounded number of launchers. With more nodes than that, each launcher starts a hub, which leads a crew
 * of its own: it gets one order a round for all of its nodes, and gives one answer. Callers see only the members.
 */
#ifndef STAGEFS_LAUNCH_CREW_H
#define STAGEFS_LAUNCH_CREW_H

#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"

/* Of those that have failed, the later explains more. */
enum member_state {
	MEMBER_ABSENT, /* not launched, or given up */
	MEMBER_READY,  /* has answered */
	MEMBER_ASKED,
	MEMBER_REFUSED, /* has answered with an error */
	MEMBER_SILENT,	/* did not answer in time */
	MEMBER_ENDED,	/* its launcher has closed the pipe */
};

struct member {
	uint32_t node;
	const char *host;
	bool launched;	/* through the launcher, rather than directly */
	json_t *ticket; /* if the launcher has started all nodes at once: see tunnel.h */
	enum member_state state;
	bool dropped;	    /* see crew_drop() */
	json_t *answer;	    /* the last */
	int64_t daemon_pid; /* 0 until it has spoken */

	/* The rest is this folder's own. */
	struct link *link;
	bool due;      /* an order is still to be sent */
	json_t *order; /* the part of it that is this member's alone, or NULL */
	char *trouble; /* in its hub's words */
};

struct crew {
	struct member *members;
	size_t count;
	int64_t timeout_ns;
	size_t fan_out; /* the most launchers, as long as hubs can run theirs */
	bool patient;	/* a round goes on at full length after a member has failed */
	bool interrupted;
	size_t nr_taken_over; /* nodes that a hub could not launch, so that we tried ourselves */

	/* A hub's own pipes, or -1. Input on the first interrupts it; on the second it shows that it lives. */
	int order_fd, answer_fd;

	/* The rest is this folder's own. */
	struct launch launch;
	struct link *links;
	size_t nr_links;
	struct member **sorted; /* what links point into */
	json_t *common;
	int64_t progress_ns, beat_ns;
	int interrupt_fd, child_fd;
};

/* The caller then sets each member's node, host and `launched`. From here on SIGINT, SIGTERM and SIGHUP end a round. */
void crew_init(struct crew *crew, size_t count, int64_t timeout_ns, size_t fan_out);
/*
 * Runs a launcher without {host}, which is to start one process on each of `hosts`, and gives members their tickets.
 * If that fails, it returns as crew_await() does, with a member refused.
 */
int crew_gather(struct crew *crew, const struct launch *launch, const json_t *hosts);
/* Starts all side by side; `launch` lacks the host and the argument. Then as crew_await(), for their greetings. */
int crew_launch(struct crew *crew, const struct launch *launch);

/* Each takes over the reference. A member gets what all are told, together with what it alone is told. */
void crew_tell(struct member *member, json_t *order);
void crew_tell_all(struct crew *crew, json_t *order);
/* Waits until all have answered, or none has for the time limit. Returns 0 if all are ready; else -EIO or -EINTR. */
int crew_await(struct crew *crew);
/* Later rounds leave it out, and do not fail for it. One that has failed keeps its state, and loses its launcher. */
void crew_drop(struct member *member);

/* The process here that lasts as long as the member's daemon. */
pid_t member_launcher_pid(const struct crew *crew, const struct member *member);
/* Lets go of the launchers, which run on. */
void crew_release(struct crew *crew);
/* Gives `order`, unless it is NULL, to daemons that can still hear it; waits for their exit; and kills what is left. */
void crew_end(struct crew *crew, json_t *order);

/* After crew_end(): the member that best explains a failure, or NULL; and how many failed. */
const struct member *crew_culprit(const struct crew *crew, size_t *nr_failed);
/* Why a member has failed, in words for the user, without its name. The caller frees it. */
char *member_trouble(const struct crew *crew, const struct member *member);
void crew_free(struct crew *crew);

/* The whole of a run of `stagefsd` as a hub, on standard input and output. Returns the exit status. */
int hub_main(void);

#endif
