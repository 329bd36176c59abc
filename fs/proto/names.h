/* Where names lie, and the steps by which they change. Nothing here reads a record. */
#ifndef STAGEFS_PROTO_NAMES_H
#define STAGEFS_PROTO_NAMES_H

#include <limits.h>

#include "fs/net/rpc.h"
#include "fs/proto/messages.h"
#include "fs/proto/records.h"

/* Lower offsets of a listing stand for its start, "." and "..". */
#define FIRST_COOKIE 3
/* A rename has the most: two entries and two inodes. */
#define MAX_STEPS 4
/* How often a call follows -EREMOTE. A directory splits once and is removed once, and news of either can be late. */
#define MAX_MOVES 4
/* A change's id is its coordinator's incarnation, above a counter of this many bits. */
#define ID_COUNTER_BITS 40

/* What STEP_NEW brings into being. Its home is the coordinator's own. It is sent up to the end of the target. */
struct newborn {
	struct inode inode;
	char target[PATH_MAX]; /* of a symbolic link; else empty */
};

/* At least FIRST_COOKIE, and below 2^63. Keyed with the job's id, so that nobody can choose names that collide. */
uint64_t entry_hash(const char *name);
/* Which node holds that entry, as far as this one knows. A node that does not hold it answers -EREMOTE. */
uint32_t entry_node(uint64_t dir, uint64_t hash);
/* As reclaim_call(), to the node that does hold it. Waits. */
int entry_call(uint64_t dir, uint64_t hash, uint32_t op, struct rpc *call);
/* Copies a name out of a message; `name` has NAME_BYTES + 1 bytes. */
int entry_copy_name(char *name, const void *bytes, size_t len);
/* Takes the next row from the payload of LIST's reply. */
int listed_unpack(const char **rows, size_t *len, struct listed *listed, char *name);

/* Whether this node knows that the directory is split. Its home always does. */
bool dir_is_split(uint64_t dir);
void dir_set_split(uint64_t dir, bool is_split);
/* The same for what another node has said, which a home does not heed. */
void dir_learn_split(uint64_t dir, bool is_split);
/* Learns it from home. Waits. */
int dir_ask_split(uint64_t dir);
/* Rises whenever entry_node() may have changed. */
uint64_t dir_count_news(void);

uint32_t step_node(const struct step *step);
/* Whether a step that came in a message or from the store is well formed. */
bool step_is_valid(const struct step *step);
/* Whether two changes that have these steps must wait for each other. */
bool step_conflicts(const struct step *a, const struct step *b);
/* Whether the step needs new room in the database. */
bool step_grows(const struct step *step);
/* Whether it changes its directory's link count. */
bool step_changes_links(const struct step *step);

#endif
