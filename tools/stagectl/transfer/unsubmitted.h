/*
 * A stage-out that never reached its job has failed too, and `down` must know. So it waits in the job's record on this
 * host, as the "transfer-add" request of one that was refused, until a later command gets through.
 */
#ifndef STAGEFS_STAGECTL_TRANSFER_UNSUBMITTED_H
#define STAGEFS_STAGECTL_TRANSFER_UNSUBMITTED_H

#include "fs/control/jobs.h"

/* Takes over `request`. */
void unsubmitted_add(struct job_handle *handle, json_t *request);
/* The same in advance: it counts as failed if this process ends before unsubmitted_withdraw(). */
void unsubmitted_announce(struct job_handle *handle, json_t *request);
void unsubmitted_withdraw(void);
/* Submits them to the job. Those that it does not take stay in the record. */
void unsubmitted_deliver(struct job_handle *handle);
bool unsubmitted_any(const struct job_handle *handle);
/* Copies those of earlier records of the same stores into a new one. */
void unsubmitted_inherit(json_t *record);

#endif
