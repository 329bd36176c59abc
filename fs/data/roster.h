/*
 * The store files that this daemon has made or found. A part is made at its first write, so without this, one that
 * someone has deleted would pass for a hole. Nothing waits.
 */
#ifndef STAGEFS_DATA_ROSTER_H
#define STAGEFS_DATA_ROSTER_H

#include "fs/base/util.h"

void roster_add(uint32_t disk, uint64_t ino);
void roster_remove(uint32_t disk, uint64_t ino);
bool roster_has(uint32_t disk, uint64_t ino);

#endif
