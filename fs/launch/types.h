/* The state of a spawner (spawner.h), and of each node that it launches. */
#ifndef STAGEFS_LAUNCH_TYPES_H
#define STAGEFS_LAUNCH_TYPES_H

#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"

/* The last three are failures. A later one is more likely the cause of the others'. */
enum member_state {
	MEMBER_ABSENT, /* not launched, or given up */
	MEMBER_READY,  /* has answered */
	MEMBER_ASKED,
	MEMBER_REFUSED, /* has answered with an error */
	MEMBER_SILENT,	/* did not answer in time */
	MEMBER_ENDED,	/* its launcher has closed the pipe */
};

struct spawned_node {
	uint32_t node;
	const char *host;
	bool launched;	/* through the launcher, rather than directly */
	json_t *ticket; /* if the launcher has started all nodes at once: see tunnel.h */
	enum member_state state;
	bool dropped;	    /* see spawner_drop() */
	json_t *answer;	    /* the last */
	int64_t daemon_pid; /* 0 until it has spoken */

	/* The rest is this folder's own. */
	struct launcher_link *link;
	bool due;      /* an order is still to be sent */
	json_t *order; /* the part of it that is this member's alone, or NULL */
	char *problem; /* why it failed, as its hub has reported */
};

struct spawner {
	struct spawned_node *members;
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
	struct launcher_link *links;
	size_t nr_links;
	struct spawned_node **sorted; /* what links point into */
	json_t *common;
	int64_t progress_ns, beat_ns;
	int interrupt_fd, child_fd;
};

#endif
