/*
 * Who may use a copy. It starts from a base: what the target has already, or else what a new file gets there. On top of
 * that comes what the job has chosen, which the source's marks tell (fs/proto/protocol.h).
 */
#ifndef STAGEFS_STAGING_POSIX_PERMISSIONS_H
#define STAGEFS_STAGING_POSIX_PERMISSIONS_H

#include "staging/posix/acl.h"
#include "staging/posix/create.h"

/* Zeroed at first, and after base_clear(). */
struct base {
	uint32_t mode, uid, gid;
	struct acl acl;
	bool is_new;	       /* nothing had the name */
	bool is_own;	       /* it is the copy itself, whose ACL need not be read or passed on */
	struct creation tried; /* what a new file was made with, so that the answer can serve the next one too */
};

struct base base_own(const struct stamp *now, bool is_new);
/* -ENOENT if no file there is one for `source` to take after. `found` is optional. */
int base_from_old(struct base *base, struct named old, const struct stamp *source, struct stamp *found);
/* Finds out by making, and removing, an empty file under the temporary name `trial`. Clear it for another directory. */
int base_from_trial(struct base *base, struct named trial, struct creation how);
void base_clear(struct base *base);

/* Whether a new file that create_file() has made for this source shows itself to nobody whom the copy is closed to. */
bool permissions_are_plain(const struct stamp *source);

struct permissions {
	const struct stamp *source;
	struct acl acl, default_acl; /* that the source was staged in with, or has been given */
	uint8_t chosen_acls;	     /* as XATTR_CHOSEN_ACLS */
	const struct base *base;
	mode_t user_umask;
	bool in_sync;	/* the source's have not changed since it was last copied to or from this target */
	bool is_remade; /* a directory that the job has put in the place of the target's: as closed as it was made */
	bool keeps_own_acls; /* a new copy of what was staged in takes nothing from its directory's default ACL */
	bool stays_open;     /* a directory that is still to be filled */
	bool always_chmod;   /* even if the mode is right */
};

/* Returns how many changes it has made. Keeps the file's stamp up to date. */
int permissions_set(struct held_file *file, const struct permissions *wanted, uint32_t *lost);

#endif
