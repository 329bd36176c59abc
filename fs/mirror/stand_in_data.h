/* The objects of a stand-in, which are those of a second copy: they are only read, and their sums are checked. */
#ifndef STAGEFS_MIRROR_STAND_IN_DATA_H
#define STAGEFS_MIRROR_STAND_IN_DATA_H

#include "fs/base/util.h"

/* In a fiber, once the store is open. */
int stand_in_data_open(struct reason *why);

#endif
