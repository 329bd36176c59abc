/* A transfer is a list of pairs, each a source and the path that becomes its copy. These are their flags. Stored. */
#ifndef STAGEFS_STAGING_COMMON_PAIR_H
#define STAGEFS_STAGING_COMMON_PAIR_H

enum {
	PAIR_OUT = 1 << 0,	/* the source is in the mount; otherwise the target is */
	PAIR_INTO = 1 << 1,	/* one of several that go into a directory: patterns see its name */
	PAIR_LOOSE = 1 << 2,	/* stagectl could not look: a file goes inside the target, if that is a directory ... */
	PAIR_SLASH = 1 << 3,	/* ... or was typed with a final slash */
	PAIR_REQUIRED = 1 << 4, /* set by the leader: `down` keeps the stores until this source has been staged out */
	PAIR_UNKNOWN = 1 << 5,	/* stands for the lines of a manifest that could not be read */
};

#endif
