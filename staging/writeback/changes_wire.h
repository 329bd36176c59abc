/* What the files behind changes.h share. They talk with OP_BACKING, whose fixed part is the kind of request. */
#ifndef STAGEFS_STAGING_WRITEBACK_CHANGES_WIRE_H
#define STAGEFS_STAGING_WRITEBACK_CHANGES_WIRE_H

#include "fs/net/rpc.h"
#include "staging/writeback/changes.h"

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
	ASK_NOTE,
	ASK_REWRITE, /* these three send an inode number */
	ASK_HOLD,
	ASK_RELEASE,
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
	uint64_t dir, cookie, uncovered;
};

struct renote_rep {
	uint64_t cookie; /* 0 at the end */
	uint32_t noted, nr_dirs;
	uint64_t dirs[RENOTE_MOST];
};

struct name_req {
	uint64_t dir;
	char name[NAME_BYTES + 1];
};

struct stored_change {
	struct change change;
	char name[NAME_BYTES + 1];
};

bool change_parse(struct db_bytes value, struct stored_change *record);
bool change_get(uint64_t id, uint64_t hash, struct stored_change *record);
void change_put(const struct stored_change *record);
/* Of an entry that was excluded when it was made. */
void changes_note_uncovered(uint64_t dir, const char *name);
bool lacks_backing(const struct inode *inode);
bool changes_are_in_order(const struct inode *inode);
uint64_t changes_latest_seq(void);
/* If set, hears of each note that is made or renewed. Must not wait. */
extern void (*changes_watcher)(uint64_t id, uint64_t hash);
/* The next note nudges the keeper again. */
void changes_collected(void);

rpc_handler changes_serve_collect, changes_serve_unpin;

#endif
