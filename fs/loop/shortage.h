/* What the daemon does when descriptors run short. All of this is under the node lock. */
#ifndef STAGEFS_LOOP_SHORTAGE_H
#define STAGEFS_LOOP_SHORTAGE_H

#include "fs/base/list.h"

/* Something that caches descriptors, and can close them. It stays registered for good. */
struct reclaimer {
	bool (*close_one)(void); /* returns false if it has none; must not wait */
	bool is_costly;		 /* it is asked only when the others have none */
	struct list link;
};

/* Does nothing if it has been added before. */
void descriptors_add_reclaimer(struct reclaimer *reclaimer);
/* Sets some descriptors aside for descriptors_make_room(). */
void descriptors_reserve(void);

static inline bool descriptors_ran_out(int err)
{
	return err == -EMFILE || err == -ENFILE;
}

/* After a call has failed with -errno `err`: whether a descriptor was freed for another try. Both wait. */
bool descriptors_reclaim(int err);
/* The same, but it may use up the reserve. For what serves other nodes or stagectl. */
bool descriptors_make_room(int err);

/* Waits for a connection and for a descriptor, and returns that, set not to block. */
int accept_with_room(int listen_fd);

#endif
