/* What a node does, at anyone's request, to the chunks that it owns. These handlers wait for the disk, never a node. */
#ifndef STAGEFS_DATA_OWNER_H
#define STAGEFS_DATA_OWNER_H

void owner_serve(void);

#endif
