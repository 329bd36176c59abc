/* Paths as users type them. Results are the caller's to free. */
#ifndef STAGEFS_BASE_PATHS_H
#define STAGEFS_BASE_PATHS_H

#include <stdio.h>
#include <sys/stat.h>
#include <sys/types.h>

#include "fs/base/util.h"

/* From the root, without "." or spare slashes. Follows no link, so it means the same on another host; ".." stays. */
int path_absolute(const char *typed, char **path);

/* As readlink(2), into PATH_MAX bytes. Anything but a positive result means "no link". */
typedef ssize_t link_reader(const char *path, char *target);

/*
 * Absolute, with every link followed and no "..". What is missing or closed to us is taken as typed. A mount point
 * itself is never asked, so a dead or hung mount can be named. `read_link` may be NULL. A link that another
 * user has put in a directory such as /tmp gives -EPERM: the kernel would not follow it either.
 */
int path_follow(const char *typed, link_reader *read_link, char **path);
/* As lstat(2); only st_mode and st_uid are used. A directory may be named with a slash at the end. */
typedef int entry_reader(const char *path, struct stat *info);
/* The same, for links in a mount that might hang. */
int path_follow_with(const char *typed, link_reader *read_link, entry_reader *look, char **path);
/* As open(2) with O_CLOEXEC and mode 0666, for a file that the user names. Returns -errno; -EPERM as path_follow(). */
int path_open(const char *typed, int flags);
/* The same for a stream, to read or to overwrite. Returns NULL and sets errno. */
FILE *path_open_stream(const char *typed, bool to_write);
/* An error of path_follow() or path_open(), in words. */
const char *path_strerror(int err);

/*
 * Refuses a place for the job's own files that lies at or below something which another user has put in a directory
 * that is open to all, and so could swap. `path` is from path_follow(); what is missing of it passes.
 */
int path_check_planted(const char *path, const char *option, struct reason *why);

/* As fchmodat(2), but fails on a link, which whoever owns the directory may just have put there. */
int chmod_no_link(int dir_fd, const char *name, mode_t mode);

/* What follows `top` in `path`: "" or "/more"; NULL if `path` is neither `top` nor below it. Borrowed from `path`. */
const char *path_below(const char *path, const char *top);

#endif
