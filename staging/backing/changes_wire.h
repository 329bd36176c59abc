/* OP_BACKING, between changes.c and changes_ask.c. The request's fixed part is the kind. */
#ifndef STAGEFS_STAGING_BACKING_CHANGES_WIRE_H
#define STAGEFS_STAGING_BACKING_CHANGES_WIRE_H

#include "staging/backing/changes.h"

#define FORGET_MOST 64
#define RENOTE_MOST 128

enum {
	ASK_NUDGE,
	ASK_MARK,
	ASK_COLLECT, /* returns 1 if more follows */
	ASK_UNPIN,
	ASK_DESCRIBE, /* the reply is a row of struct described */
	ASK_FORGET,
	ASK_RENOTE,
	ASK_TALLY,
	NR_ASKS,
};

struct collect_req {
	uint64_t offset, pin;
};

struct described {
	struct facts facts;
	char name[NAME_BYTES + 1];
};

struct renote_req {
	uint64_t dir, cookie;
};

struct renote_rep {
	uint64_t cookie; /* 0 at the end */
	uint32_t noted, nr_dirs;
	uint64_t dirs[RENOTE_MOST];
};

#endif
