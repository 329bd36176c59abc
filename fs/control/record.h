/*
 * What `up` and each daemon leave on their hosts: a job's options, hosts and mount points. With it, a host with no
 * daemon reaches the job, and `down` clears up after daemons that died. It holds no secret, but it does hold a command
 * that gets run, so it is trusted only in a folder that is the user's and closed to all others.
 */
#ifndef STAGEFS_CONTROL_RECORD_H
#define STAGEFS_CONTROL_RECORD_H

#include "fs/control/json.h"
#include "fs/control/names.h"

/* A record's list of the stage-outs that never reached the job: see tools/stagectl/transfer/unsubmitted.h. */
#define RECORD_UNSUBMITTED "untold_outs"

/* Opens `name` in `dir_fd` if it is a folder, not a link to one, that only this user may enter. Else -errno. */
int private_folder_open(int dir_fd, const char *name);
/* Writes a new file in a private folder. */
int private_file_write(int folder_fd, const char *name, const json_t *value);
/* NULL if it is missing, or holds no object. */
json_t *private_file_read(int folder_fd, const char *name);

int record_write(const struct tag *tag, json_t *record);
/* Calls `fn`, which borrows the record, for each of this user's. */
void records_each(void (*fn)(const struct tag *tag, json_t *record));
/* Has `fn` change a record, which no other process changes meanwhile. -ENOENT if this host has none. */
int record_change(const struct tag *tag, void (*fn)(json_t *record, void *arg), void *arg);
void record_remove(const struct tag *tag);

#endif
