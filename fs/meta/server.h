/* The metadata server: all that a node does as a home. It keeps names, attributes, chunk maps, leases and locks. */
#ifndef STAGEFS_META_SERVER_H
#define STAGEFS_META_SERVER_H

/* Registers its handlers, and locks again what the intent log holds. */
int meta_serve(void);
/* Completes, in the background, what a crash left half done. */
void meta_recover(void);

#endif
