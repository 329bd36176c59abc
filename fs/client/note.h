/* What this node has written and home has yet to hear of: see struct note_req. Nothing here waits. */
#ifndef STAGEFS_CLIENT_NOTE_H
#define STAGEFS_CLIENT_NOTE_H

#include "fs/client/open_file.h"

/* The note that goes with a request about `ino`, and what to call once home has answered it. */
struct note_req note_take(uint64_t ino);
void note_delivered(const struct note_req *note);

/* Brings file->written_ns up to date with writes that were made under grants. */
void grant_notice_writes(struct open_file *file);
/* The length of the longest object that has been granted for writing. */
uint64_t grant_written_length(const struct open_file *file);

#endif
