/* What a node does, at anyone's request, to the chunks that it owns. These handlers wait for the disk, never a node. */
#ifndef STAGEFS_STORAGE_SERVER_H
#define STAGEFS_STORAGE_SERVER_H

void owner_serve(void);

#endif
