/* Brings stdio's reads and writes to the library. */
#ifndef STAGEFS_PRELOAD_STREAMS_H
#define STAGEFS_PRELOAD_STREAMS_H

void streams_start(void);
/* A stream is about to use this descriptor. */
void streams_notice(int fd);

#endif
