/*
 * What the storage server tells and asks about the second copy of its objects, which fs/mirror keeps. All may wait,
 * so none is called with an object's lock or share, unless it says that it does not.
 */
#ifndef STAGEFS_STORAGE_SECOND_COPY_H
#define STAGEFS_STORAGE_SECOND_COPY_H

#include "fs/storage/object.h"

enum object_change {
	CHANGE_WRITE,  /* by a program, which will close or flush the file; an allocation too */
	CHANGE_RANGE,  /* a punch or a load, which is complete in itself */
	CHANGE_LENGTH, /* likewise; to the start of the range */
};

struct second_copy_hooks {
	/* Does not wait. It follows the change with no wait in between, and comes before tamper_end_change(). */
	void (*changed)(struct object *object, enum object_change change, struct span bytes);
	/* Before the change is answered: brings the partner what it must have by then. */
	int (*pass_on)(struct object *object);
	/* Before a process may write to the range unseen. Returns 0, or where the part ends that it may not, or -errno.
	 */
	int64_t (*lend)(struct object *object, struct span bytes);
	/* Brings the partner all that has been written. */
	int (*secure)(struct object *object);
	/* Does not wait. From where on the partner may lack the object's bytes. */
	uint64_t (*secured_end)(const struct object *object);
	/* Before objects are removed. */
	void (*drop)(uint32_t disk, const uint64_t *inos, size_t count);
	/* Before chunks of a file that the backing directory holds are loaded: the object does without a second copy.
	 */
	int (*forgo)(uint64_t ino, uint32_t disk);
	/* Finds out how much room the partner has now. */
	void (*ask_room)(void);
};

/* NULL in a job with one copy, and in a stand-in. */
extern const struct second_copy_hooks *second_copy;
/* In a stand-in, whose objects are a second copy: reads and checks the sums. Returns how many bytes, or -errno. */
extern ssize_t (*stand_in_read)(uint64_t ino, uint32_t disk, void *buffer, size_t len, uint64_t offset);

#endif
