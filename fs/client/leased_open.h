/*
 * Opens that home is not told of. A lease on a file's attributes proves that nobody is changing it, and home recalls
 * that before any change or removal. So a kernel may read the file, and keep its pages, on the lease alone. The open
 * is reported before the lease ends, and from then on is part of the session like any other. That is soon, unless many
 * nodes hold the lease: then it is kept going for as long as it can be.
 */
#ifndef STAGEFS_CLIENT_LEASED_OPEN_H
#define STAGEFS_CLIENT_LEASED_OPEN_H

#include "fs/client/open_file.h"

/* `extend` keeps the file's lease going and says until when it lasts, or gives 0 to have the open reported. */
void leased_open_serve(int64_t (*extend)(struct open_file *file));

/* For the first handle of a file, which `found` shows to be leased. Returns whether that will do. Does not wait. */
bool leased_open_begin(struct open_file *file, const struct found *found);
/* After the last handle, with the file's mutex held. Returns whether home has never heard of them. */
bool leased_open_end(struct open_file *file);
/*
 * Before a lease on the inode is given up, or anything else is asked of home that needs the file open. It needs no
 * mutex, here or at home, and waits for no page, so it may be part of a recall. If it fails, home may not know.
 */
int leased_open_report(uint64_t ino);
/* The same, if it has gone unreported for longer than most. A grant needs the session. */
void leased_open_report_old(struct open_file *file);
/* Around a change of this node's own, for which home recalls nothing here. The first reports, and so waits. */
void leased_open_bar(uint64_t ino);
void leased_open_unbar(uint64_t ino);

#endif
