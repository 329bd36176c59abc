/* Asking every node the same thing, in rounds. A node that fails to answer once is not waited for again. */
#ifndef STAGEFS_STAGEFSD_BROADCAST_H
#define STAGEFS_STAGEFSD_BROADCAST_H

#include "fs/control/server.h"

struct broadcast_node {
	bool lost;
	json_t *reply; /* to the last round; NULL if it failed */
};

struct broadcast {
	struct broadcast_node *nodes;
	uint32_t nr_lost;
	bool hurried;	/* for commands that answer at once: a node that takes a few seconds is lost */
	json_t *errors; /* from nodes that did answer, in all rounds: json_bytes(), each with its node's name */
};

/* Registers the command by which nodes pass a round on. */
void broadcast_init(void);

struct broadcast broadcast_begin(void);
/* These run in a fiber, and wait. `args` is borrowed, and may be NULL. */
void broadcast_one(struct broadcast *broadcast, uint32_t node, const char *name, json_t *args);
void broadcast_all(struct broadcast *broadcast, const char *name, json_t *args);
/* For a command after which a node passes nothing on: each gets it only after those below it. */
void broadcast_all_inward(struct broadcast *broadcast, const char *name, json_t *args);
void broadcast_end(struct broadcast *broadcast);

#endif
