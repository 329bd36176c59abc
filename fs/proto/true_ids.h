/*
 * In a user namespace the kernel lets no ID pass but the user's own. So libstagefs-enter.so exchanges the others with
 * the daemon, which is outside, as extended attributes whose content the kernel does not know.
 *
 * For a file outside the mount, it turns to any inode of the mount, and ends the name with a dot and the number of a
 * descriptor of the file. The daemon then acts for it, with no right that the user lacks: only they can use the mount.
 */
#ifndef STAGEFS_PROTO_TRUE_IDS_H
#define STAGEFS_PROTO_TRUE_IDS_H

#include <stdint.h>

#define TRUE_PREFIX "system.stagefs."
/* Is read as a struct true_ids, and set as a uint32_t, the group. */
#define TRUE_IDS TRUE_PREFIX "ids"
#define TRUE_ACCESS_ACL TRUE_PREFIX "access"
#define TRUE_DEFAULT_ACL TRUE_PREFIX "default"

struct true_ids {
	uint64_t ino;
	uint32_t uid, gid, mode;
	uint32_t user; /* the daemon's; in a further namespace the program has another, and other numbers for all */
};

#endif
