/* What other commands use of `stagectl report`. */
#ifndef STAGEFS_STAGECTL_REPORT_REPORT_H
#define STAGEFS_STAGECTL_REPORT_REPORT_H

#include "fs/control/client.h"

/*
 * Writes the job's report to `path`: as a page if that ends in .html or .htm, as JSON for .json, and else as text.
 * Prints its own errors. Returns EXIT_DONE if the file was written, even with nodes missing from it, or EXIT_FAILED.
 */
int report_keep(struct job_handle *handle, const char *path);

#endif
