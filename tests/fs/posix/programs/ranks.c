/* The main() of the MPI test programs, and their test pattern. */
#include "ranks.h"

#include <stdio.h>
#include <stdlib.h>

int rank, nr_ranks;

void fail(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: on rank %d, this does not hold: %s\n", file, line, rank, what);
	exit(1);
}

int value_at(long index)
{
	return (int)(index * 7919 % 1000003) + 1;
}

int *make_values(long first, long stride, long count)
{
	int *values = malloc(count * sizeof(*values));

	CHECK(values);
	for (long i = 0; i < count; i++)
		values[i] = value_at(first + i * stride);
	return values;
}

void check_values(const int *values, long first, long stride, long count)
{
	for (long i = 0; i < count; i++)
		CHECK(values[i] == value_at(first + i * stride));
}

int next_rank(void)
{
	return (rank + 1) % nr_ranks;
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &nr_ranks);
	run_cases();
	MPI_Finalize();
	return 0;
}
