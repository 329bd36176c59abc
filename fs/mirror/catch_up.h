/* Brings the partner's objects up to date on a new link: compares lists, and sends those that may differ. */
#ifndef STAGEFS_MIRROR_CATCH_UP_H
#define STAGEFS_MIRROR_CATCH_UP_H

/* See mirror_catch_up_data. */
int catch_up_data(void);
/* The objects of a store that is resumed have been checked. Until then, damage here could spoil a good copy. */
void catch_up_allow(void);

#endif
