/*
 * A dead mount answers from the kernel's caches until its leases end, for as long as any process holds on to it. A job
 * that is resumed knows nothing of those leases, and must outwait them. So each store names its node's last mount, and
 * the wait is spared if the kernel has let go of that. Both block.
 */
#ifndef STAGEFS_STAGEFSD_OLD_MOUNT_H
#define STAGEFS_STAGEFSD_OLD_MOUNT_H

/* Names the mount that is at job.mount_path, or none. Before that gets its first answer. */
void old_mount_note(void);
/* Once the store is locked, so that its last daemon is gone, and before any node serves. */
void old_mount_outwait(void);

#endif
