/* Another stagefsd on this host, which takes this one's orders as it would take stagectl's (startup.h). All blocks. */
#ifndef STAGEFS_STAGEFSD_HELPER_H
#define STAGEFS_STAGEFSD_HELPER_H

#include <sys/types.h>

#include "fs/control/lines.h"

struct helper {
	pid_t pid; /* 0 if there is none */
	int fd;	   /* it never blocks, and shows the end when the helper has ended */
	struct lines lines;
};

/* The helper shares our standard error, and ends when we do. */
int helper_start(struct helper *helper, struct reason *why);
/* Takes over `order`. Adds what the helper says to `answer`, which may be NULL. */
int helper_ask(struct helper *helper, json_t *order, json_t *answer, struct reason *why);
/* Hangs up, and waits for its end. */
void helper_end(struct helper *helper);

#endif
