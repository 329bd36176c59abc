/*
 * The second copy that this node keeps of its ward (ward_of()): the folder "second" in each of its own. Each is shaped
 * like the ward's folder on the disk of that number, but the first has a journal in place of a database. For fibers.
 */
#ifndef STAGEFS_MIRROR_SECOND_H
#define STAGEFS_MIRROR_SECOND_H

#include "fs/base/util.h"

#define SECOND_FOLDER "second"

/* Makes what is missing. */
int second_open(struct reason *why);
/* The folder on that disk. It stays open. */
int second_dir_fd(uint32_t disk);
/* 0, or why this node takes nothing for its ward now. Does not wait. */
int second_check(void);
/* From here on second_check() fails. */
void second_refuse(void);
/* Once all of the copy is on the disks. */
int second_mark_stopped(void);

/* If set, brings the copy's data to the disks at a clean stop. */
extern int (*second_flush_data)(void);

#endif
