/* What each kind of file system can be trusted with. */
#ifndef STAGEFS_STAGING_POSIX_FSTYPE_H
#define STAGEFS_STAGING_POSIX_FSTYPE_H

enum {
	FS_LOCAL = 1 << 0,	   /* no other host sees it */
	FS_SYNCS_WHOLE = 1 << 1,   /* syncfs() is as good as fsync() of every file, and reports errors */
	FS_COPIES_ITSELF = 1 << 2, /* copy_file_range() moves nothing over a network */
	FS_CACHES_NAMES = 1 << 3, /* a client trusts a directory's names until it sees that the directory has changed */
	FS_OWN_NUMBERS = 1 << 4,  /* each host may number the inodes for itself */
};

unsigned int fs_traits(int fd);

#endif
