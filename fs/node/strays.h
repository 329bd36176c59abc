/*
 * Store files that processes still use through an earlier daemon's mount. Passthrough outlives its daemon, and nothing
 * can end it, so the new daemon takes those pins over and holds them until the last such descriptor is closed.
 */
#ifndef STAGEFS_NODE_STRAYS_H
#define STAGEFS_NODE_STRAYS_H

/* In a fiber, before any request is served: finds them, pins those that may be written, and ends all old grants. */
void strays_adopt(void);
/* Once other nodes can be reached: pins the rest, in the background. */
void strays_adopt_readers(void);

#endif
