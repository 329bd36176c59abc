/* fcntl and flock locks, at their file's home. A waiter is a parked fiber, so any number can wait. */
#ifndef STAGEFS_META_LOCK_H
#define STAGEFS_META_LOCK_H

void lock_serve(void);

#endif
