/* Daemons that stagectl has launched, while it still talks to them over their launchers' pipes (see startup.h). */
#ifndef STAGEFS_STAGECTL_CREW_H
#define STAGEFS_STAGECTL_CREW_H

#include <signal.h>

#include "fs/control/lines.h"
#include "fs/job/launcher.h"

enum member_state {
	MEMBER_READY, /* has answered */
	MEMBER_ASKED,
	MEMBER_REFUSED, /* has answered with an error */
	MEMBER_SILENT,	/* did not answer in time */
	MEMBER_ENDED,	/* its launcher has closed the pipe */
};

struct member {
	uint32_t node;
	const char *host;
	enum member_state state;
	json_t *answer;	    /* the last */
	int64_t daemon_pid; /* 0 until it has spoken */
	bool launched;	    /* through the launcher, rather than directly */

	/* The rest is crew.c's own. */
	struct child child;
	bool exited;
	siginfo_t exit;
	struct lines lines;
	json_t *order; /* a string: the line being sent */
	size_t sent;
	char said[400]; /* the end of what the launcher has printed */
};

struct crew {
	struct member *members;
	size_t count;
	int64_t timeout_ns;
	bool patient; /* a round goes on at full length after a member has failed */
	int signal;   /* the one that has interrupted us, or 0 */
	int signal_fd;
};

/* The caller then sets each member's node, host and `launched`. From here on SIGINT, SIGTERM and SIGHUP end a round. */
void crew_init(struct crew *crew, size_t count, int64_t timeout_ns);
/* Starts all launchers side by side; `launch` lacks the host. Then as crew_await(), for the daemons' greetings. */
int crew_launch(struct crew *crew, const struct launch *launch);

/* Each takes over the reference to `order`. */
void crew_tell(struct member *member, json_t *order);
void crew_tell_all(struct crew *crew, json_t *order);
/* Waits until all have answered, or none has for the time limit. Returns 0 if all are ready; else -EIO or -EINTR. */
int crew_await(struct crew *crew);

/* Lets go of the launchers, which run on. */
void crew_release(struct crew *crew);
/* Gives `order`, unless it is NULL, to daemons that can still hear it; waits for them to exit; and kills what is left.
 */
void crew_end(struct crew *crew, json_t *order);

/* After crew_end(): the member that best explains a failure, or NULL; and how many failed. */
const struct member *crew_culprit(const struct crew *crew, size_t *nr_failed);
/* Why a member has failed, in words for the user, without its name. The caller frees it. */
char *member_trouble(const struct crew *crew, const struct member *member);
void crew_free(struct crew *crew);

#endif
