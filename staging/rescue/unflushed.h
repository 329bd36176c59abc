/*
 * After a power cut, each node's records are those of another moment, so a rename that was not flushed may have
 * reached one directory and not the other. This gives every inode one name again, where its records allow.
 */
#ifndef STAGEFS_STAGING_RESCUE_UNFLUSHED_H
#define STAGEFS_STAGING_RESCUE_UNFLUSHED_H

#include "staging/rescue/catalog.h"

/* For a catalog that is settled otherwise. */
void unflushed_end_renames(struct catalog *catalog);

#endif
