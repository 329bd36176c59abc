/* Asking a daemon on this host, with no search for its job and no other to fall back on. */
#ifndef STAGEFS_CONTROL_NEIGHBOUR_H
#define STAGEFS_CONTROL_NEIGHBOUR_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* Blocks. Takes over `args`. -ETIMEDOUT after so long a silence. */
int neighbour_ask(const char *daemon, const char *command, json_t *args, int64_t silence_ns, json_t **reply,
		  struct reason *why);

#endif
