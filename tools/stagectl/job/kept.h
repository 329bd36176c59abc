/* What `down` advises when it keeps the stores. */
#ifndef STAGEFS_STAGECTL_JOB_KEPT_H
#define STAGEFS_STAGECTL_JOB_KEPT_H

#include "fs/control/jobs.h"

void kept_tell(const struct job_handle *handle, const json_t *outcome);

#endif
