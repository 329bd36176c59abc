/*
 * One launcher's three pipes, and what is at their far end. Nothing here waits. A launcher is not reaped before
 * link_close(), so its process ID stays ours to signal.
 */
#ifndef STAGEFS_LAUNCH_LINK_H
#define STAGEFS_LAUNCH_LINK_H

#include <signal.h>

#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"

enum link_kind {
	LINK_DAEMON,
	LINK_HUB,   /* starts further nodes, and speaks for them */
	LINK_WHOLE, /* a launcher that has started all nodes at once: it takes no orders */
};

struct launcher_link {
	enum link_kind kind;
	struct spawned_node **members; /* those that it was made for; the first is on the host at its far end */
	size_t nr_members;
	struct child child;
	int64_t peer_pid; /* 0 until the far end has spoken */
	bool asked;	  /* an answer is due */
	bool silent;	  /* and did not come in time */
	bool leads;	  /* a hub that has reported the launch of its nodes */
	int64_t heard_ns;
	bool exited;
	siginfo_t exit;
	struct lines lines;
	json_t *order; /* a string: the line being sent */
	size_t sent;
	struct output_tail said;
};

/* `order` is borrowed. It replaces one that is not yet sent in full. */
void link_send(struct launcher_link *link, const json_t *order);

/* For when poll() finds the pipes ready. */
void link_write(struct launcher_link *link);
bool link_read_errors(struct launcher_link *link);
/* Calls `fn`, which takes over the reference, for each answer that is due. */
void link_read(struct launcher_link *link, void (*fn)(void *arg, struct launcher_link *link, json_t *answer),
	       void *arg);
void link_check_exit(struct launcher_link *link);

bool link_is_running(const struct launcher_link *link);
void link_signal(const struct launcher_link *link, int number);
/* Closes the pipes. A launcher that still runs, runs on. */
void link_close(struct launcher_link *link);

#endif
