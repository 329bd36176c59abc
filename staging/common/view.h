/* Telling whether two processes see the same files. */
#ifndef STAGEFS_STAGING_COMMON_VIEW_H
#define STAGEFS_STAGING_COMMON_VIEW_H

#include <stdint.h>

/* Equal on one host, and never 0. */
uint64_t view_of_host(void);
/* Equal in one mount namespace of one host. */
uint64_t view_of_mounts(void);

#endif
