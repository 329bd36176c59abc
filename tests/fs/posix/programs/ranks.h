/*
 * What the MPI test programs share. Each is a list of cases; a case writes files in the working directory, reads back
 * what another rank wrote, and ends the program if a call fails or a value is wrong.
 */
#ifndef STAGEFS_TESTS_RANKS_H
#define STAGEFS_TESTS_RANKS_H

#include <mpi.h>

extern int rank, nr_ranks;

/* Each program supplies this. It runs between MPI_Init() and MPI_Finalize(). */
void run_cases(void);

_Noreturn void fail(const char *file, int line, const char *what);

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
/* For calls that return 0 on success, as MPI's and netCDF's do. */
#define OK(call) CHECK((call) == 0)

/* What belongs at an index: never 0, and not the same as anywhere near. */
int value_at(long index);
/* Returns values `first`, `first + stride`, ... in memory that the caller frees. */
int *make_values(long first, long stride, long count);
/* Checks that `values` holds those. */
void check_values(const int *values, long first, long stride, long count);
int next_rank(void);

#endif
