/*
 * Passthrough descriptors that have lost a lock. Their reads do not pass the daemon, but all that others write to their
 * file does, since the pin keeps it here. So they are revoked before the store file next changes.
 *
 * Those of a dead daemon's mount cannot be. For its successor, a store file has the sticky bit while it is in
 * passthrough and locked; it then takes no change until they are closed.
 */
#ifndef STAGEFS_CLIENT_REVOKE_H
#define STAGEFS_CLIENT_REVOKE_H

#include "fs/client/open_file.h"

/* After each change of the locks that this node holds. Waits. */
void revoke_note_locks(struct open_file *file);
/* The file's locks are lost. Does not wait. */
void revoke_soon(struct open_file *file);
/* Carries out a revocation that is due. Waits. */
int revoke_if_due(struct open_file *file);

#endif
