/*
 * A node that is stopped or cut off may be given up meanwhile, and its own store then no longer tells the truth. So it
 * answers programs only for a moment after its partner or a witness, who would refuse it, has answered a ping. That is
 * over long before any node counts it as lost.
 */
#ifndef STAGEFS_MIRROR_STANDING_H
#define STAGEFS_MIRROR_STANDING_H

/* In a fiber. Sets gate.confirm (fs/net/gate.h). */
void standing_start(void);
void standing_stop(void);

#endif
