/* The second copy, as the node starts and stops it. All of it runs in fibers, and does nothing with one copy. */
#ifndef STAGEFS_MIRROR_MIRROR_H
#define STAGEFS_MIRROR_MIRROR_H

#include "fs/base/util.h"

/* Once the node's own store is open. */
int mirror_open(struct reason *why);
/* Registers the handlers. */
void mirror_serve(void);
/* Straight after rpc_start(). Does not wait. */
void mirror_start(void);
/* After db_close(): sends the last changes. */
void mirror_stop(void);
/* Takes no more from the ward. With `keep`, flushes its copy and marks that as cleanly stopped. */
void mirror_close(bool keep);

#endif
