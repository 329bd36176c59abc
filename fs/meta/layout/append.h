/* Appends. Home carries each out itself, under the file's mutex, so none can overlap another or wait for a client. */
#ifndef STAGEFS_META_LAYOUT_APPEND_H
#define STAGEFS_META_LAYOUT_APPEND_H

void append_serve(void);

#endif
