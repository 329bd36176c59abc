/* Between the athena workload and its file formats. */
#ifndef BENCH_ATHENA_H
#define BENCH_ATHENA_H

#include "bench/stagebench/core/workload.h"

struct mesh {
	const char *id;
	int64_t side; /* cells along a block */
	int64_t nr_blocks;
	int64_t root[3]; /* cells of the root grid */
	bool refined, xdmf;
	char *buffer; /* holds a rank's share of any one format */
};

/* The consecutive blocks that a rank writes or reads. */
struct athena_share {
	MPI_Comm comm; /* of the ranks that take part; MPI_COMM_NULL on the others */
	int64_t first, count;
	int64_t fewest; /* the least count of any rank that takes part */
};

#define RST_FINAL (-1) /* in place of an output's number */

/* Writers and readers are collective, and time one phase each. Writers return its time. */
void athdf_claim(const struct mesh *mesh, int64_t number);
double athdf_write(const struct mesh *mesh, const struct athena_share *share, int64_t number);
void athdf_read(const struct mesh *mesh, const struct athena_share *share, int64_t number);
int64_t athdf_blocks_in_file(const struct mesh *mesh);

int64_t rst_block_bytes(const struct mesh *mesh);
void rst_claim(const struct mesh *mesh, int64_t number);
double rst_write(const struct mesh *mesh, const struct athena_share *share, int64_t number);
void rst_read(const struct mesh *mesh, const struct athena_share *share, int64_t number);
int64_t rst_blocks_in_file(const struct mesh *mesh);

#endif
