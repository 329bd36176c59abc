/* The fixed parts of the file system's requests and replies. protocol.h pairs them up. */
#ifndef STAGEFS_PROTO_MESSAGES_H
#define STAGEFS_PROTO_MESSAGES_H

#include "fs/net/op.h"
#include "fs/proto/types.h"

struct ino_req {
	uint64_t ino;
};

/* An entry, by the hash of its name. With inode 0, none. */
struct entry_req {
	uint64_t ino, dir, hash;
};

/*
 * Requests about a file carry a note of the sender's last write to it that home has not heard of (realtime_ns, or
 * 0), so that writes cost home no message. The result of NOTE and SYNC is how many nodes have it open for writing.
 */
struct note_req {
	uint64_t ino;
	int64_t written_ns;
};

/* Attributes and names */

struct attr_rep {
	struct attr attr;
	uint8_t leased, popular; /* the second: several other nodes have that lease too */
	uint16_t times_leased;	 /* a directory's times have a lease of their own */
	uint16_t links_in_doubt; /* a lost node has decided whether it gained or lost a name */
	uint16_t written_unseen; /* see pages_are_written_unseen() */
};

struct setattr_req {
	struct note_req note;
	struct attr_change change;
	uint32_t from_kernel, unused;
};

/* In place of setxattr()'s flags, for POSIX_ACL_ACCESS and POSIX_ACL_DEFAULT, which an empty value removes. */
enum {
	SET_ACL_INHERITED = 1 << 8, /* it is what a copy gets from its directory too */
	SET_ACL_EXACT = 1 << 9,	    /* a copy is to have just this, even if it is none; an empty one removes nothing */
	SET_ACL_DROPS_SETGID = 1 << 10,
};

/* The payload is the name, and for SETXATTR the value after it. */
struct xattr_req {
	uint64_t ino;
	uint32_t name_len, flags;
	uint32_t from_kernel, remove;
};

/*
 * The request's payload is the name. Attributes come along, as the reply's payload, if the entry's node is home.
 * Inode 0 is a lease on the name's absence.
 */
struct lookup_rep {
	uint64_t ino;
	uint32_t type;
	uint16_t leased, popular; /* as in struct attr_rep */
};

struct list_req {
	uint64_t dir, cookie;
	uint32_t most;
	uint16_t with_leases; /* on the names */
	uint16_t is_ahead;    /* nobody has asked for it yet, so -EBUSY unless it is cheap and likely to last */
};

struct list_rep {
	uint32_t leased; /* the listing itself */
	uint16_t ends;
	uint16_t is_split; /* so the entries are to be had from its shards, by SHARD_LIST */
};

/* The payload is a row of inode numbers, and the reply's one of struct attr_rep. */
struct getattr_many_req {
	uint32_t at_once, unused; /* leaves out what home would have to wait for */
};

/* The reply's payload is a row of these, each followed by its name. */
struct listed {
	uint64_t ino, cookie;
	uint32_t type;
	uint16_t name_len, leased;
};

/* What of an inode a lease covers: one of these, or the entry whose name has that hash. */
enum {
	LEASE_ATTR,
	LEASE_TIMES, /* of a directory */
	LEASE_LISTING,
};

/* As a RECALL's request, with an entry's name as payload. */
struct lease_key {
	uint64_t ino, part;
};

#define MAX_EXCLUDED 16384

/* The request is the last `heard`, or 0. The reply's payload is a row of struct lease_key, which are not extended. */
struct extend_rep {
	uint64_t heard;
	uint32_t restart;    /* nor is any other lease that has been asked for so far */
	uint32_t is_crowded; /* many nodes have terms with this home */
	int64_t for_ns;	     /* the term, from when the request arrived */
};

/* Relays: see fs/client/relay.h. */

/* The payload is a request for `op`: its fixed part, then its payload. For a term, only the first two count. */
struct borrow_req {
	uint64_t heard;
	uint32_t home, op;
	uint32_t out_cap, unused;
};

/* The payload is the struct lease_key that the answer rests on; then its fixed part and payload, unless it failed. */
struct borrow_rep {
	int32_t result;
	uint32_t nr_keys;
	uint32_t popular, unused;
};

static inline size_t borrow_reply_bytes(const struct borrow_req *req)
{
	/* Beyond three keys, each stands for a longer part of the answer's payload. */
	return 3 * sizeof(struct lease_key) + RPC_MAX_FIXED_BYTES + 2 * (size_t)req->out_cap;
}

/* The payload is as a RECALL's. The result is 1 if a node that may have had the lease was not reached. */
struct relay_recall_req {
	struct lease_key key;
	uint32_t home, origin;
};

/* Changes of names: see fs/client/txn.h. Steps are the payload. */

enum step_kind {
	STEP_ENTRY = 1, /* dir/name, which is `old_ino` (0: absent), becomes `ino` (0: is removed) */
	STEP_NEW,	/* `ino`, which comes into being, is named dir/name */
	STEP_LINK,	/* `ino` gains the name dir/name */
	STEP_UNLINK,	/* `ino` loses a name */
	STEP_MOVE,	/* one of `ino`'s names becomes dir/name */
	STEP_MOVE_LOCK, /* holds the job-wide right to give a directory another parent */
};

/* Stored. */
struct step {
	uint32_t kind, name_len;
	uint64_t dir, ino, old_ino;
	uint32_t type, old_type; /* S_IFMT bits of `ino` and `old_ino` */
	uint64_t only_version;	 /* STEP_UNLINK: 0, or refuse a file that has writers or another version */
	char name[NAME_BYTES + 1];
};

/* In a rename, a kernel keeps the new name for as long as it would have kept the old one, which may be LEASE_NS. */
#define KERNEL_CARRIES 2

/* Stored. */
struct txn_req {
	uint64_t id;	     /* unique to the coordinator, through its restarts too */
	uint64_t done_below; /* the coordinator's lower ids, since its start, need no record any more */
	int64_t time_ns;
	uint32_t coordinator, decider;
	uint32_t part;		/* tells apart the shares of one change that a node prepares */
	uint32_t may_wait;	/* the coordinator holds nothing yet, so waiting cannot deadlock */
	uint32_t from_kernel;	/* the coordinator's kernel asked for this, and needs no recall; or KERNEL_CARRIES */
	uint32_t shared;	/* other nodes have prepared, and may ask for the outcome */
	uint32_t commit;	/* TXN_FINISH */
	uint32_t newborn_bytes; /* how many at the payload's end are a struct newborn, and no steps */
};

struct txn_rep {
	uint32_t leased; /* the coordinator may cache the name that step 0 set */
	uint32_t unused;
};

/* Split directories: see fs/meta/names/split.h and tally.h */

enum split_action {
	SPLIT_ENTRIES, /* the payload is as that of LIST's reply */
	SPLIT_HOLDERS, /* the payload is a row of struct name_holder */
	SPLIT_FLUSH,
	SPLIT_FINAL,
	SPLIT_DROP,
};

struct split_req {
	uint64_t dir, attempt;
	uint32_t action, unused;
};

struct name_holder {
	uint64_t hash;
	uint32_t node, for_ms;
};

struct tally_req {
	uint64_t dir;
	uint32_t rearms, unused; /* the shard is to announce its next change */
};

struct tally_rep {
	uint64_t nr_changes;
	int64_t changed_ns;
	int32_t subdirs;
	uint16_t has_entries;
	uint16_t may_change; /* without announcing it */
};

/* Open files, at home */

enum pin {
	PIN_NONE,
	PIN_READ,  /* the kernel reads the store's file directly */
	PIN_MAP,   /* and may write to it through mappings; write() still comes to the daemon */
	PIN_WRITE, /* and writes to it */
};

struct open_req {
	uint64_t ino;
	uint16_t pin; /* the most that is wanted */
	uint16_t by_kernel;
	uint8_t writable, appends;
	uint8_t has_copy; /* a replica or pages: the sender may read without asking where the data is */
	uint8_t caches;	  /* its kernel is to keep pages, if the file is quiet */
	uint64_t serial;  /* see session_admit_once() */
};

struct open_rep {
	uint8_t pin;
	uint8_t is_quiet; /* `caches` was asked for, and nobody has the file open for writing */
	uint16_t pin_disk;
	uint32_t generation;
	uint64_t version;
	uint64_t size; /* if it was opened by the kernel */
	uint32_t nr_writable;
	uint32_t is_shared;  /* many nodes have lately read it from the backing directory */
	struct extent first; /* a start on the map; empty if there is none to cache */
};

/* Chunks first to end - 1, claimed ahead and never written. */
struct give_back {
	uint64_t first, end;
};

struct close_req {
	struct note_req note;
	struct give_back unused_chunks;
	uint64_t written_bytes; /* see vfs_count_written() */
	uint32_t stays_open;	/* only the writing ends */
	uint32_t torn;		/* see vfs_tear() */
	uint64_t serial;	/* see session_admit_once() */
};

/* Asks who owns chunks from `first` on. The reply's payload is a row of struct extent. */
struct map_req {
	uint64_t ino, first;
};

struct map_rep {
	uint32_t generation;
	uint16_t watched; /* CLAIM: some kernel caches the file's pages, so writes must be reported */
	uint16_t shared;  /* CLAIM: another node's kernel has it open, so growth must be reported */
};

#define MAX_CLAIM_CHUNKS 64
/* Chunks that go to other nodes than the sender are claimed ahead for good, and therefore not far. */
#define MAX_SPREAD_AHEAD 16

/* Makes the sender a writer, and gives chunks first to end - 1 owners. Replies as MAP does. */
struct claim_req {
	uint64_t ino, first, end;
	struct give_back unused_chunks;
	uint32_t ahead;		 /* how many more chunks the sender would like */
	uint32_t disk;		 /* the sender's, for the new chunks; NO_VOLUME if it has no room */
	uint32_t nr_interleaved; /* see stride_count_nodes() */
	uint32_t expects_all;	 /* even if no other node has opened the file yet */
	uint64_t serial;	 /* see session_admit_once() */
};

/* The owner of `chunk` has no room for `bytes` more. */
struct spill_req {
	uint64_t ino, chunk, bytes;
	uint32_t generation, unused;
};

/* A range whose cached pages are out of date. A length of 0 reaches to the end of the file. */
struct pages_req {
	uint64_t ino, offset, len;
	uint32_t spare_sender; /* the sender's own pages are the source of the change */
	uint32_t unused;
};

/* In that generation, the file is at least so long. See fs/meta/coherence/growth.h. */
struct size_req {
	uint64_t ino, size;
	uint32_t generation;
	uint32_t shrunk; /* SIZE: it has been longer */
};

struct grew_rep {
	uint64_t told; /* what every kernel knows by now */
	uint32_t shared, unused;
};

/* The payload is the data, and the reply says where that ends. */
struct append_req {
	uint64_t ino;
	uint64_t call; /* the same in all requests of one call; 0 if none can follow. See fs/client/caller.h */
};

struct append_rep {
	uint64_t size;
	uint32_t generation, unused;
	uint32_t volumes[2]; /* where its first and its last byte went */
};

/* Asks for the node's roomiest disk other than `disk` (which may be NO_VOLUME), and answers with it. */
struct disk_room {
	uint64_t bytes;
	uint32_t disk, unused;
};

struct space_req {
	uint32_t may_lag;
	uint32_t clean_is_free; /* what the backing directory holds too counts as free */
};

/* One version's data or map, from a node further up: see fs/client/parcel.h. The reply's payload is what was asked. */
struct spread_req {
	uint64_t ino, version, size;
	uint64_t offset; /* of what `reader` reads, within one chunk */
	uint32_t len;
	uint16_t root, reader;
	uint16_t is_whole;  /* the sender wants all of that chunk */
	uint16_t is_wanted; /* by many nodes */
	uint16_t is_sparse, unused;
};

struct spread_rep {
	uint32_t generation, age_ms; /* of a map */
	uint32_t is_shared, unused;  /* another node has asked for those bytes too */
};

/* The backing directory: see fs/meta/layout/load.h and evict.h */

#define MAX_LOAD_CHUNKS 4

/* Asks for the right to bring chunks from `first` on to the sender's `disk`; with NO_VOLUME, only to read them. */
struct load_req {
	uint64_t ino, first, end;
	uint64_t ticket; /* the sender's name for this load */
	uint32_t disk;
	uint32_t past_owner; /* with no disk: also a chunk that has an owner, if the file is INODE_BACKED */
};

/* What to read: bytes from chunk `first` on. `end` is 0 if that chunk is no longer in the backing directory. */
struct load_rep {
	uint64_t end, len;
	uint32_t revision;
	uint32_t is_backed; /* the whole file is as the backing directory has it */
};

struct load_end_req {
	uint64_t ino, ticket;
	uint64_t length; /* of the object */
	uint32_t done, unused;
};

/* The sender wants to change the chunk, and has no room to load it. */
struct load_here_req {
	uint64_t ino, chunk;
	uint32_t may_wait, unused;
};

/* Frees what the sender's `disk` holds of chunks first to end - 1. */
struct evict_req {
	uint64_t ino, first, end;
	uint32_t disk, unused;
};

struct committed_req {
	uint64_t ino, version;
};

struct renew_req {
	struct attr attr;
	uint64_t how; /* enum renewal */
};

struct room_req {
	uint64_t bytes;
	uint32_t disk; /* or NO_VOLUME for any */
	uint32_t may_wait;
};

/* Locks */

enum lock_action {
	LOCK_TEST,
	LOCK_TRY,
	LOCK_WAIT,
	LOCK_CANCEL,	 /* ends the wait that has `ticket`; -ENOENT if there is none */
	LOCK_END_HANDLE, /* drops all that was locked through `handle` */
};

struct lock_range {
	uint64_t first, last;
	uint32_t type; /* F_RDLCK, F_WRLCK or F_UNLCK */
	uint32_t pid;
};

struct lock_req {
	uint64_t ino, owner, handle, ticket;
	struct lock_range range;
	uint32_t action, is_flock;
};

/* See fs/meta/coherence/deadlock.h. FOLLOW_WAIT names only the lock's owner; FOLLOW_HOLDERS has what that waits for. */
struct deadlock_req {
	struct lock_req lock;
	uint64_t origin_owner;
	uint32_t origin_node, hops;
};

/* Sessions: see fs/meta/coherence/session.h */

enum locks_fate {
	LOCKS_KEPT,
	LOCKS_FORGOTTEN, /* home has restarted, and has given nobody else a lock yet */
	LOCKS_LOST,
};

/* The request is the sender's last serial: see session_admit_once(). */
struct suspend_rep {
	uint64_t epoch;
	uint32_t locks, unused; /* enum locks_fate */
};

/* The payload is a row of struct holding. */
struct restore_req {
	uint64_t epoch;
	uint32_t more, unused; /* another request brings the rest */
};

/* An open file or, if `lock.handle` is not 0, a lock on one. */
struct holding {
	struct lock_req lock; /* has the inode's number in any case */
	int64_t written_ns;
	uint8_t writable, writes, caches, pin;
	uint16_t pin_disk, by_kernel;
};

/* A node's object of a file, at its owner */

enum object_action {
	OBJECT_STAT,
	OBJECT_HELD,	 /* as OBJECT_STAT, and counts the bytes that are not in holes */
	OBJECT_SECURE,	 /* as OBJECT_STAT, and brings the second copy up to date */
	OBJECT_SETTLE,	 /* the same, but goes on if the partner cannot take it */
	OBJECT_ADOPT,	 /* OBJECT_SECURE, also of what was only cached from the backing directory */
	OBJECT_SEEK_GAP, /* gives the first lost byte in the range, or its end */
	OBJECT_FENCE,  /* refuses older generations from now on, and waits for their I/O; -EBUSY for a granted range */
	OBJECT_CUT,    /* OBJECT_FENCE, and ends the object at `offset` if it is longer */
	OBJECT_RESIZE, /* OBJECT_FENCE, and ends the object at `offset` */
	OBJECT_PIN,    /* makes the object `offset` long if it is shorter, and clears its time of last write */
	OBJECT_SYNC,
	OBJECT_ALLOCATE,
	OBJECT_RESERVE, /* OBJECT_ALLOCATE that keeps the length */
	OBJECT_PUNCH,
	OBJECT_SEEK_DATA, /* both give the range's end if there is none in it */
	OBJECT_SEEK_HOLE,
	OBJECT_MERGE, /* OBJECT_WRITE only: the payload is `len` bytes and their twin (fs/storage/merge.h) */
};

struct object_req {
	uint64_t ino, offset, len;
	uint32_t generation;
	uint16_t disk;
	uint16_t action; /* for OP_OBJECT; for OP_OBJECT_WRITE, 1 to append instead */
};

struct object_rep {
	uint64_t length, used_bytes;
	uint64_t value;	    /* OBJECT_HELD, and those that seek */
	int64_t written_ns; /* the store file's modification time; 0 if nothing wrote since OBJECT_PIN */
	uint32_t granted; /* a process holds a grant (fs/proto/grant.h), so the object keeps its chunks through a cut */
	uint32_t hides_writes; /* OBJECT_PIN: a write through a mapping may leave written_ns alone, as on tmpfs */
	uint64_t second_bytes; /* OBJECT_HELD: how many of those its partner holds too */
	uint64_t gap_end;      /* OBJECT_SEEK_GAP: where that gap ends, within the range */
	uint64_t lost_from;    /* with `has_lost_end`: see fs/storage/gaps.h */
	uint32_t has_gaps, has_lost_end;
};

#endif
