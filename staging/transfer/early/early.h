/*
 * Early passes: the stage-outs that `stagectl run` makes while its command is running. Node 0 leads them.
 *
 *   choose.c   scans the sources, and says which files may leave, and which early copies may go
 *   filling.c  tells it which directories are still being filled
 *   pass.c     has the engine copy those, and then gives them their names, in order
 *   ledger.c   remembers each early copy, and what was at its target before
 *   settle.c   takes early copies back, and lets a stage-out end as if there had been none
 *
 * An early copy only stands in. It does not count as saved, and what it replaces is set aside. A stage-out of its file
 * confirms or replaces it, and the old file then gets the fate that this would have given it. An early copy is removed
 * only while the sync state shows that nobody has touched it, and no stage-out has confirmed it.
 */
#ifndef STAGEFS_STAGING_TRANSFER_EARLY_EARLY_H
#define STAGEFS_STAGING_TRANSFER_EARLY_EARLY_H

#include "staging/transfer/transfer.h"

/* The steps of an early pass. The first returns whether the next two have anything to do; the last always follows. */
bool early_plan(struct transfer *transfer);
void early_copy(struct transfer *transfer, struct mover *mover);
/* Once all nodes have handed their copies in. */
void early_commit(struct transfer *transfer, struct mover *mover);
void early_end(struct transfer *transfer);

/* For any other transfer, before its movers join. Sets `keeps_early` and `has_early_in_way`. */
void early_look(struct transfer *transfer);
/* Before its walk: takes back early files where directories now are, and the reverse. */
void early_make_way(struct transfer *transfer, struct mover *mover);
/* Once all has been copied. */
void early_settle(struct transfer *transfer, struct mover *mover);

#endif
