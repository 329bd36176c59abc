/* What nodes ask of each other's file system, by who answers, and the ways to call a home or a volume. */
#ifndef STAGEFS_PROTO_PROTOCOL_H
#define STAGEFS_PROTO_PROTOCOL_H

#include "fs/net/rpc.h"
#include "fs/proto/messages.h"

/* To a metadata server. Those of a session have RPC_UNHELD, and wait in session_admit() instead. */
#define META_OPS(X)                                                               \
	X(5, GETATTR, note_req, attr_rep, 0)                                      \
	X(6, GETATTR_MANY, getattr_many_req, nothing, 0)                          \
	X(7, GETATTR_SETTLED, note_req, attr_rep, 0)                              \
	X(8, SETATTR, setattr_req, attr_rep, RPC_CHANGES)                         \
	X(9, GETXATTR, xattr_req, nothing, 0)                                     \
	X(10, LISTXATTR, ino_req, nothing, 0)                                     \
	X(11, SETXATTR, xattr_req, nothing, RPC_CHANGES)                          \
	X(12, LOOKUP, ino_req, lookup_rep, 0)                                     \
	X(13, LIST, list_req, list_rep, 0)                                        \
	X(14, PARENT, ino_req, number_rep, 0)                                     \
	X(16, TXN_PREPARE, txn_req, nothing, RPC_CHANGES)                         \
	X(17, TXN_DECIDE, txn_req, txn_rep, RPC_CHANGES)                          \
	X(18, TXN_FINISH, txn_req, nothing, RPC_CHANGES)                          \
	X(19, TXN_OUTCOME, txn_req, nothing, RPC_CHANGES)                         \
	X(20, OPEN, open_req, open_rep, RPC_UNHELD)                               \
	X(21, CLOSE, close_req, nothing, RPC_UNHELD)                              \
	X(22, NOTE, note_req, nothing, 0)                                         \
	X(23, SYNC, note_req, nothing, 0)                                         \
	X(24, MAP, map_req, map_rep, 0)                                           \
	X(25, CLAIM, claim_req, map_rep, RPC_UNHELD | RPC_CHANGES)                \
	X(27, SPILL, spill_req, nothing, RPC_CHANGES)                             \
	X(28, APPEND, append_req, append_rep, RPC_BULK | RPC_NESTS | RPC_CHANGES) \
	X(29, WHERE, ino_req, nothing, 0)                                         \
	X(30, WATCH, ino_req, nothing, RPC_UNHELD)                                \
	X(32, WROTE, pages_req, nothing, 0)                                       \
	X(34, LOCK, lock_req, lock_range, RPC_UNHELD | RPC_SLOW)                  \
	X(36, PURGE, nothing, nothing, 0)                                         \
	X(48, LOAD_BEGIN, load_req, load_rep, 0)                                  \
	X(49, LOAD_END, load_end_req, nothing, 0)                                 \
	X(51, EVICT, evict_req, nothing, 0)                                       \
	X(52, COMMITTED, committed_req, nothing, 0)                               \
	X(53, RENEW, renew_req, number_rep, 0)                                    \
	X(57, DIRTY_SPACE, nothing, space, 0)                                     \
	X(58, MAP_FOR_OPENS, map_req, map_rep, 0)                                 \
	X(62, KEEP, nothing, nothing, RPC_UPKEEP | RPC_UNHELD)                    \
	X(64, SUSPEND, number_rep, suspend_rep, RPC_UPKEEP | RPC_UNHELD)          \
	X(65, RESTORE, restore_req, nothing, RPC_UPKEEP | RPC_UNHELD)             \
	X(66, GETATTR_RECORDED, ino_req, attr_rep, 0)                             \
	X(68, SYNC_PATH, entry_req, entry_req, 0)                                 \
	X(69, STAT, note_req, attr_rep, 0)                                        \
	X(73, FOLLOW_HOLDERS, deadlock_req, nothing, 0)                           \
	X(75, GREW, size_req, grew_rep, 0)                                        \
	X(78, SPLIT, split_req, nothing, RPC_CHANGES)                             \
	X(79, IS_SPLIT, ino_req, nothing, 0)                                      \
	X(80, SHARD_LIST, list_req, list_rep, 0)                                  \
	X(81, SHARD_ANNOUNCE, ino_req, nothing, 0)                                \
	X(82, SHARD_REPORT, tally_req, tally_rep, 0)                              \
	X(83, GETATTR_RIGHTS, note_req, attr_rep, 0)                              \
	X(84, LEND, borrow_req, borrow_rep, 0)                                    \
	X(85, EXTEND, number_rep, extend_rep, 0)                                  \
	X(86, EXTEND_LENT, borrow_req, extend_rep, 0)                             \
	X(87, REPORT_OPEN, ino_req, nothing, RPC_UNHELD)                          \
	X(90, NEW_INO, nothing, number_rep, 0)                                    \
	X(91, MAKE_UNNAMED, nothing, nothing, 0)                                  \
	X(92, REPLICAS_ANNOUNCE, number_rep, nothing, 0)                          \
	X(93, REPLICAS_HOLDERS, nothing, nothing, 0)                              \
	X(113, FIND_NAMED, ino_req, lookup_rep, 0)

/* To a storage server. */
#define STORAGE_OPS(X)                                       \
	X(37, ROOM, nothing, space, 0)                       \
	X(39, OBJECT, object_req, object_rep, 0)             \
	X(40, OBJECT_READ, object_req, nothing, RPC_BULK)    \
	X(41, OBJECT_WRITE, object_req, nothing, RPC_BULK)   \
	X(42, OBJECT_DROP, object_req, nothing, RPC_CHANGES) \
	X(43, DISK_ROOM, disk_room, disk_room, 0)            \
	X(50, LOADING, load_end_req, nothing, 0)             \
	X(54, MAKE_ROOM, room_req, nothing, 0)               \
	X(55, LOAD_HERE, load_here_req, nothing, 0)          \
	X(56, NAMES_ROOM, nothing, nothing, 0)               \
	X(94, REPLICAS_HELD, nothing, number_rep, 0)         \
	X(95, REPLICAS_WITHDRAW, nothing, nothing, 0)

/* To a client. */
#define CLIENT_OPS(X)                                                         \
	X(15, RECALL, lease_key, nothing, 0)                                  \
	X(26, GIVE_BACK, ino_req, give_back, 0)                               \
	X(31, WATCHED, ino_req, nothing, 0)                                   \
	X(33, DROP_PAGES, pages_req, nothing, 0)                              \
	X(35, DRAIN, ino_req, note_req, 0)                                    \
	X(38, JOB_SPACE, space_req, space, 0)                                 \
	X(63, REMIND, nothing, nothing, RPC_UPKEEP | RPC_UNHELD)              \
	X(67, WRITE_BACK, ino_req, nothing, 0)                                \
	X(70, ASK_NOTE, ino_req, note_req, 0)                                 \
	X(71, SETID, ino_req, nothing, 0)                                     \
	X(72, FOLLOW_WAIT, deadlock_req, nothing, 0)                          \
	X(74, SHARED, ino_req, nothing, 0)                                    \
	X(76, SIZE, size_req, nothing, 0)                                     \
	X(77, APPEND_END, append_req, nothing, 0)                             \
	X(88, REPORT_OPENS, number_rep, nothing, 0)                           \
	X(89, RELAY, borrow_req, borrow_rep, RPC_UNHELD | RPC_UNGATED)        \
	X(96, RELAY_EXTEND, borrow_req, extend_rep, RPC_UNHELD | RPC_UNGATED) \
	X(97, RELAY_RECALL, relay_recall_req, nothing, 0)                     \
	X(98, SPREAD_READ, spread_req, spread_rep, RPC_BULK | RPC_NESTS)      \
	X(99, SPREAD_MAP, spread_req, spread_rep, 0)                          \
	X(110, NEW_MAP, size_req, nothing, 0)

/* To a node as both home and owner: see fs/node/object_check.c. */
#define CHECK_OPS(X) X(59, CHECK_OBJECTS, nothing, nothing, RPC_UNHELD)

#define OTHER_OPS(X) STORAGE_OPS(X) CLIENT_OPS(X) CHECK_OPS(X)
#define FS_OPS(X) META_OPS(X) OTHER_OPS(X)

enum {
	FS_OPS(RPC_OP_NUMBER)
};

void protocol_define(void);

/* As rpc_call() and rpc_ask(), to whichever node serves the inode's home. */
int home_call(uint64_t ino, uint32_t op, struct rpc *call);
int home_ask(uint64_t ino, uint32_t op, const void *req, void *rep);
/* OP_OBJECT, about the volume's object. */
int volume_ask(uint32_t volume, struct object_req req, struct object_rep *rep);

#endif
