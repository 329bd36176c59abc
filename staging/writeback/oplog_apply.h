/* Applies the outcome of an operation to the backing index, and reports the conflicts that it met. */
#ifndef STAGEFS_STAGING_WRITEBACK_OPLOG_APPLY_H
#define STAGEFS_STAGING_WRITEBACK_OPLOG_APPLY_H

#include "staging/writeback/oplog_pack.h"

/* Within a change of the database. */
void oplog_apply(const struct oplog_record *record, const struct nsop *op);

#endif
