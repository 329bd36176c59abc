/* The records of the inodes whose home this node is. Nothing here waits. */
#ifndef STAGEFS_META_INODE_H
#define STAGEFS_META_INODE_H

#include "fs/db/db.h"
#include "fs/proto/messages.h"
#include "fs/proto/records.h"

/* Counts this start in job.incarnation, and makes the root if it belongs here and is missing. */
int inode_start(void);
/* When the store was last opened (realtime_ns), or 0 if the store is new. */
int64_t inode_reopened_ns(void);
/* A number that has never been used, or 0 with a full disk. */
uint64_t inode_next_number(void);

/* -ESTALE if there is none. */
int inode_get(uint64_t ino, struct inode *inode);
/* Reads the inode and begins a change of the database, which is open only on success. */
int inode_begin(uint64_t ino, struct inode *inode, enum db_need need);
/* Within a change of the database. */
void inode_put(const struct inode *inode);
/* A change of its own, which only rewrites a record. */
int inode_save(const struct inode *inode);
/* Within a change of the database: the record, and its extended attributes. */
void inode_delete(uint64_t ino);

/* If set, hears of each record that is put, and with NULL of each that is deleted. Must not wait. */
extern void (*inode_watcher)(uint64_t ino, const struct inode *inode);

/* Notes a change of the content at `time_ns`, unless a later one is known. Returns whether the inode changed. */
bool inode_touch(struct inode *inode, int64_t time_ns);
/* Takes in a writer's note of its last write. */
int inode_take_note(const struct note_req *note);
/* How many files and links may have a version other than the one that SET_SAVED recorded. */
uint64_t inode_count_unsaved(void);

#endif
