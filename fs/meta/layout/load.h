/*
 * Home's side of loading chunks from the backing directory. One node at a time may load a chunk, so it is read once
 * for the whole job. A load begins under the file's mutex but ends without it, and nobody waits for one with the mutex.
 */
#ifndef STAGEFS_META_LAYOUT_LOAD_H
#define STAGEFS_META_LAYOUT_LOAD_H

void load_serve(void);

#endif
