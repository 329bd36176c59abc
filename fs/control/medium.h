/* What a directory's file system keeps its data on. Blocks. */
#ifndef STAGEFS_CONTROL_MEDIUM_H
#define STAGEFS_CONTROL_MEDIUM_H

enum medium_kind {
	MEDIUM_DISK, /* or not known to be anything else */
	MEDIUM_SPINNING_DISK,
	MEDIUM_MEMORY,
	MEDIUM_NETWORK,
};

struct medium {
	enum medium_kind kind;
	char type[128]; /* "xfs", or with what lies beneath: "ext4 on zram0", "overlay on tmpfs" */
};

/* `path` has its links followed. */
struct medium medium_of(const char *path);

#endif
