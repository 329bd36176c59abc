/*
 * Making a file or directory as the job would have made it there: with the mode that its program asked for, under that
 * program's umask. The target's file system then applies its default ACL, group and set-group-ID bit by its own rules.
 */
#ifndef STAGEFS_STAGING_POSIX_CREATE_H
#define STAGEFS_STAGING_POSIX_CREATE_H

#include "staging/posix/posix.h"

struct creation {
	mode_t mode, umask;
};

#define PRIVATE_FILE ((struct creation){ S_IRUSR | S_IWUSR, 0 })
#define PRIVATE_DIR ((struct creation){ S_IRWXU, 0 })

/* `user_umask` is for what no program has given a mode. The owner's bits are as the source has them. */
struct creation creation_of(const struct stamp *source, mode_t user_umask);

/*
 * Each gives the owner the rights to fill what it makes. A file is returned open for writing; its name is a temporary
 * one, so what has it already is a leftover, or planted, and is removed and never opened.
 */
int create_file(struct named name, struct creation how);
int create_dir(struct named name, struct creation how);

/* These take a temporary name too, and give -E_CANNOT_KEEP where the file system cannot hold such a file or link. */
int create_fifo(struct named name, struct creation how);
int create_symlink(struct named name, const char *text);
int create_hard_link(struct named name, struct named existing);

#endif
