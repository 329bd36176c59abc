/* The ward's objects, as this node keeps them: see fs/fsck/sums.h. No handler waits for another node. For fibers. */
#ifndef STAGEFS_MIRROR_SECOND_DATA_H
#define STAGEFS_MIRROR_SECOND_DATA_H

/* After second_open(): counts the room that they take. */
void second_data_count(void);
void second_data_serve(void);

#endif
