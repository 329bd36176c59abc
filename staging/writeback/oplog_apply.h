/* Applies the outcome of an operation to the backing index, and reports the conflicts that it met. */
#ifndef STAGEFS_STAGING_WRITEBACK_OPLOG_APPLY_H
#define STAGEFS_STAGING_WRITEBACK_OPLOG_APPLY_H

#include "staging/writeback/oplog_pack.h"

/* Within a change of the database. */
void oplog_apply(const struct oplog_record *record, const struct nsop *op);

/* log_backups.c. Likewise, when `old` has been kept. Returns whether that is only for as long as a log is open. */
bool log_backup_note(const struct oplog_record *record, const struct nsop *op, const struct backing_dentry *old);

#endif
