/*
 * A file that is opened for writing again and again never stands still for as long as a copy takes. So its home can be
 * asked to hold up such opens while the copy catches up. A hold ends by itself, and takes a small share of the time.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_WRITER_HOLD_H
#define STAGEFS_STAGING_WRITEBACK_WRITER_HOLD_H

#include "fs/base/util.h"

/* Waits until the file has no writer. -EBUSY if one stays, or it is too soon after the last hold. */
int hold_begin(uint64_t ino);
void hold_end(uint64_t ino);
/* The hook `holds_up`. */
bool hold_stops_writer(uint64_t ino);

#endif
