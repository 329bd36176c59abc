/*
 * What a node's client and its own storage server ask of each other without a message. That is how a node's own data
 * moves at the speed of its disk. All of it is for fibers.
 */
#ifndef STAGEFS_PROTO_LOCAL_H
#define STAGEFS_PROTO_LOCAL_H

#include "fs/base/list.h"
#include "fs/proto/grant.h"
#include "fs/proto/messages.h"

/* What the storage server asks of the client. Only the last may wait. */
struct local_client {
	/* Has this node's processes ask again for their grants on the file. */
	void (*revoke_grants)(uint64_t ino);
	enum pin (*pin_of)(uint64_t ino);
	bool (*is_writable)(uint64_t ino);
	/* Another node reads the range from this one, or is about to read it at its owner. Returns whether many do. */
	bool (*note_served)(const struct object_req *range, uint32_t reader);
	/* Before one of the file's objects is changed. Returns -EIO if that must not happen. */
	int (*before_change)(uint64_t ino);
};

/* Set before the store is opened. */
extern const struct local_client *local_client;

/* Space. Only reclaim_make() waits. */

/* The next disk in turn that has room for `bytes`, or NO_VOLUME. */
uint32_t space_next_disk(uint64_t bytes);
/* What more the disk can take now, within the node's capacity. */
uint64_t disk_room(uint32_t disk);
uint64_t disk_block_bytes(void);
/* What the node could hold with nothing else on its disks. */
uint64_t disk_total_bytes(void);
/* Returns `err`. If that says that the disk is failing, it gets no new chunks until it passes a test. */
int disk_failed(uint32_t disk, int err);
/* Evicts on this node until `bytes` fit. Returns whether it had to, or -ENOSPC. */
int reclaim_make(uint32_t disk, uint64_t bytes);
/* Notes a use of the range, which then is the last to be evicted. */
void lru_read(uint64_t ino, uint32_t disk, uint64_t offset, uint64_t len);

/* Objects */

/* Looks at each of the inode's store files that is open, and returns -EIO if one that is held is lost. */
int object_check_all(uint64_t ino);
/* Starts to write the range to the disks; with `drop`, waits for that and takes it out of memory. */
int object_advise(uint64_t ino, uint64_t offset, uint64_t len, bool drop);
/* Marks the store file for a later daemon while `locks` has any: see fs/client/revoke.h. Returns whether it could. */
bool object_mark_locked(uint64_t ino, uint32_t disk, const struct list *locks);

/* The whole content of a new object. One with no length is passed over. */
struct object_fill {
	struct object_req req;
	const void *data;
	bool done;
};

void objects_fill(struct object_fill *fills, size_t count);

/* Loading from the backing directory. These wait. */

/*
 * Loads chunk `first`, and up to `end` if it can, or waits for whoever is loading it. After 0 the caller looks for the
 * chunk again. -ENOSPC if no room can be made by evicting.
 */
int load_chunks(uint64_t ino, uint64_t first, uint64_t end);
/* The chunk at `offset`, which is to be changed: waits for room, and else has another node load it. */
int load_for_writing(uint64_t ino, uint64_t offset);
/* Reads within one chunk, and keeps nothing. Returns how much; -ESTALE if the caller must look for the chunk again. */
int load_past_store(uint64_t ino, void *buffer, size_t len, uint64_t offset, bool past_owner);

/* Lending an object to processes, for their grants. The first, the last and lend_make_room() wait. */

struct lent;

/* NULL if it cannot be lent. */
struct lent *lend_begin(uint64_t ino, uint32_t disk);
int lend_stat(struct lent *lent, struct object_rep *rep);
/* Whether an object whose time was `seen_ns` has been written since. */
bool lend_shows_write(const struct object_rep *now, int64_t seen_ns);
/* Whether so many more bytes may be kept from eviction. */
bool lend_may_grow(const struct lent *lent, uint64_t bytes);
/* Before that many are allocated for a grant. Returns whether there is room. */
bool lend_make_room(struct lent *lent, uint64_t bytes);
/*
 * Before a write grant. With two copies, narrows the range to begin at the asked offset, so that what may change is
 * known; and refuses bytes that the partner has been promised, whose changes must go to it at once. Waits.
 */
bool lend_for_writing(struct lent *lent, struct object_req *range, struct grant *grant);
/* A process has written there, perhaps after its grant was revoked. Waits. */
int lend_wrote(struct lent *lent, uint64_t offset, uint64_t len);
/* Fills in a GRANT_GIVEN, and keeps the range's chunks here. Returns false if its generation has ended. */
bool lend_grant(struct lent *lent, const struct object_req *range, struct grant *grant);
/* A process has found the store file with that inode number too short. */
void lend_found_short(struct lent *lent, uint64_t store_ino);
void lend_end_grants(struct lent *lent);
void lend_end(struct lent *lent);

bool grant_identify(int fd, struct grant_file *file);

/* Replicas. `attr` must be under a lease. Only replica_read() waits. */

bool replica_exists(uint64_t ino);
/* The same, for one that is still being filled too, after a look at its file. */
bool replica_is_intact(uint64_t ino);
bool replica_has(const struct attr *attr, uint64_t chunk);
/* Reads within the file's size, and at most to the chunk's end. Returns how much; 0 if no replica can serve. */
size_t replica_read(const struct attr *attr, void *buffer, size_t len, uint64_t offset);
/* Fills in the run and file of a GRANT_LENT. Returns whether there is one. */
bool replica_lend(const struct attr *attr, struct grant *grant);

/*
 * Unasked replicas are those of what was read twice. They take only spare room, and are the first to go. The first of
 * these does not wait.
 */

/* Whether there is room for a chunk, if need be in place of unasked replicas that were last used before `since_ns`. */
bool replicas_welcome_unasked(int64_t since_ns);
/* `attr` was under a lease before the data was read. Returns whether this began a replica, which home must hear of. */
bool replica_put_unasked(const struct attr *attr, uint64_t chunk, const void *data, size_t len);
/* Nothing makes room for passthrough writes. So there are no unasked replicas from such a pin until its end. */
void replicas_begin_unseen_writes(void);
void replicas_end_unseen_writes(void);

#endif
