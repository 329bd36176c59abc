/*
 * A mount that was made in a user namespace, which has no ID but the user's own. The kernel would change no inode with
 * another owner or group there, such as a project's.
 */
#ifndef STAGEFS_FUSE_OWN_IDS_H
#define STAGEFS_FUSE_OWN_IDS_H

#include "fs/fuse/wire.h"

/* On such a mount, shows a file as the user's, with the rights that they really have. */
struct fuse_attr own_ids_show(struct fuse_attr attr);

#endif
