/*
 * The files of `srun --output=out.%t` and its like. slurmstepd would open those on each node, outside the job's
 * namespace, and the command would not find in the cache what its tasks have printed. So each task opens its own.
 */
#ifndef STAGEFS_STAGECTL_EXEC_STREAMS_H
#define STAGEFS_STAGECTL_EXEC_STREAMS_H

#include "fs/control/names.h"

#define NR_STREAMS 3
#define STREAMS_APPEND "--append"

/* By descriptor, each with its "=": srun's words, and those of `stagectl --enter`. */
extern const char *const stream_options[NR_STREAMS];

bool stream_is_opened_on_node(const char *pattern);
/* In a task: opens those that are not NULL. Says why not, and returns an exit status. */
int streams_open(const char *const *patterns, bool append, const struct tag *tag);

#endif
