/* The files in the work directory by which hosts hand over what their stores hold, and get their slices. */
#ifndef STAGEFS_STAGING_RESCUE_DUMP_H
#define STAGEFS_STAGING_RESCUE_DUMP_H

#include "staging/rescue/rows.h"
#include "staging/rescue/stores.h"

/* As stores_scan(), into the file of `volume`. The result has "trouble" if that could not be written. */
json_t *dump_write(int work_fd, uint32_t volume, size_t index);
/* Passes that file on to `sink`, and removes it. */
int dump_read(int work_fd, uint32_t volume, const struct superblock *superblock, const struct store_sink *sink);

/* Each serial is used once, so that no host's cache of the shared file system can be out of date. */
int slices_write(int work_fd, uint64_t serial, const struct rows *slices);
/* Into `slices`, which is empty. Removes the file. */
int slices_read(int work_fd, uint64_t serial, size_t count, struct rows *slices);

#endif
