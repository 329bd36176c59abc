/* Prints the results as a table or as JSON. */
#ifndef BENCH_REPORT_H
#define BENCH_REPORT_H

#include "bench/stagebench/core/options.h"

/* Finds out which file system holds run.dir, while that exists. */
void report_find_file_system(void);
/* Collective; rank 0 prints. `preset` may be NULL. */
void report_print(const struct setting *const *tables, const struct preset *preset);
void report_version(void);

#endif
