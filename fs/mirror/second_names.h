/* The partner's end of the link (link.h): it appends its ward's parcels to the journal of the second copy. */
#ifndef STAGEFS_MIRROR_SECOND_NAMES_H
#define STAGEFS_MIRROR_SECOND_NAMES_H

void second_names_serve(void);
/* After second_refuse(). Waits. */
int second_names_flush(void);

#endif
