/* A node's first open and last close of a file, the pin, and what concerns all of a file's owners at once. */
#ifndef STAGEFS_META_OPEN_H
#define STAGEFS_META_OPEN_H

void open_serve(void);

#endif
