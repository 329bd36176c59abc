/*
 * A stage-out that never reached its job has failed too, and `down` must know. So it waits in the job's record on this
 * host, as the "transfer-add" request of one that was refused, until a later command gets through.
 */
#ifndef STAGEFS_STAGECTL_TRANSFER_UNTOLD_H
#define STAGEFS_STAGECTL_TRANSFER_UNTOLD_H

#include "fs/control/known.h"

/* Takes over `request`. */
void untold_add(struct known_job *known, json_t *request);
/* The same, for one that has failed if this process ends before untold_withdraw(). */
void untold_announce(struct known_job *known, json_t *request);
void untold_withdraw(void);
/* Tells the job of them, as far as it listens. */
void untold_deliver(struct known_job *known);
bool untold_any(const struct known_job *known);
/* Copies those of earlier records of the same stores into a new one. */
void untold_inherit(json_t *record);

#endif
