/*
 * Other jobs' temporary files in the backing directory. Nothing there tells whether such a job still runs or can be
 * resumed, or whether its file is the only copy of something. So they are named, and never removed.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_LEFTOVERS_H
#define STAGEFS_STAGING_WRITEBACK_LEFTOVERS_H

#include "fs/control/json.h"

/* For each name that a listing finds in the directory at this absolute path. */
void leftovers_note(const char *dir, const char *name);
/* At the flusher, when the job ends: looks for more, and appends a line for each. Waits, for the timeout at most. */
void leftovers_report(json_t *warnings);

#endif
