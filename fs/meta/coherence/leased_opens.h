/*
 * Home's side of fs/client/leased_open.h.
 *
 * A change does not wait for a holder whose lease has run out. That node is asked for its opens in the background, and
 * the file is not freed meanwhile. A silent one counts as having the file open until it has restored its session, or
 * is dead.
 */
#ifndef STAGEFS_META_COHERENCE_LEASED_OPENS_H
#define STAGEFS_META_COHERENCE_LEASED_OPENS_H

#include "fs/meta/file.h"

void leased_opens_serve(void);
/* After a recall: waits until all who may have the file open are among its openers. */
void leased_opens_await(const struct file *file);

#endif
