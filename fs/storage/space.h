/* The job's space as a whole, and getting back at once what removed files still hold. */
#ifndef STAGEFS_STORAGE_SPACE_H
#define STAGEFS_STORAGE_SPACE_H

void space_serve(void);

/* Both wait. The first frees the removed files whose home this node is; the second, all. */
void space_reclaim_here(void);
void space_reclaim_everywhere(void);

#endif
