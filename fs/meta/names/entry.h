/* Directory entries, at the node that holds them. They are keyed by a hash of the name, which also orders listings. */
#ifndef STAGEFS_META_NAMES_ENTRY_H
#define STAGEFS_META_NAMES_ENTRY_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

/* Lower offsets of a listing stand for its start, "." and "..". */
#define FIRST_COOKIE 3

/* Stored, with the name after it. */
struct entry {
	uint64_t ino;
	uint32_t type, unused;
};

/* At least FIRST_COOKIE, and below 2^63. Keyed with the job's id, so that nobody can choose names that collide. */
uint64_t entry_hash(const char *name);
/* Which node holds that entry. */
uint32_t entry_node(uint64_t dir, uint64_t hash);
/* Copies a name out of a message; `name` has NAME_BYTES + 1 bytes. */
int entry_copy_name(char *name, const void *bytes, size_t len);

/* -ENOENT if there is none, and -ENOSPC if another name has its hash. */
int entry_get(uint64_t dir, const char *name, struct entry *entry);
/* Within a change of the database. An inode number of 0 removes the entry. */
void entry_set(uint64_t dir, const char *name, struct entry entry);
bool entry_none_in(uint64_t dir);
/* Packs a listing as the reply to LIST from `node`. Returns how many entries it holds. */
int entry_list(const struct list_req *req, uint32_t node, void *out, size_t out_cap, size_t *out_len);

#endif
