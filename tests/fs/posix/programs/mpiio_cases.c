/* The ways in which an MPI-IO library makes one rank depend on what another did to a file. */
#include <stdlib.h>

#include "ranks.h"

/* Each rank's share, in ints. Together they span several chunks, and none ends at a page's end. */
#define SHARE 200003L
#define RUN 331

static MPI_File open_new(const char *name, int access)
{
	MPI_File file;

	OK(MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | access, MPI_INFO_NULL, &file));
	return file;
}

static void write_share(MPI_File file, int owner)
{
	int *values = make_values(owner * SHARE, 1, SHARE);

	OK(MPI_File_write_at(file, owner * SHARE * sizeof(int), values, SHARE, MPI_INT, MPI_STATUS_IGNORE));
	free(values);
}

static void check_share(MPI_File file, int owner)
{
	static int values[SHARE];

	OK(MPI_File_read_at(file, owner * SHARE * sizeof(int), values, SHARE, MPI_INT, MPI_STATUS_IGNORE));
	check_values(values, owner * SHARE, 1, SHARE);
}

static void check_size(MPI_File file, MPI_Offset wanted)
{
	MPI_Offset size;

	MPI_Barrier(MPI_COMM_WORLD);
	OK(MPI_File_get_size(file, &size));
	CHECK(size == wanted);
	MPI_Barrier(MPI_COMM_WORLD);
}

/* Every rank deletes the name, one creates it, and the rest open it just after their own ENOENT. */
static void delete_and_create(void)
{
	for (int round = 0; round < 5; round++) {
		int deleted = MPI_File_delete("recreated", MPI_INFO_NULL) == MPI_SUCCESS, winners;
		int value = value_at(round + rank);
		MPI_File file;

		MPI_Allreduce(&deleted, &winners, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
		CHECK(winners == (round > 0));
		file = open_new("recreated", MPI_MODE_WRONLY);
		OK(MPI_File_write_at_all(file, rank * sizeof(int), &value, 1, MPI_INT, MPI_STATUS_IGNORE));
		OK(MPI_File_close(&file));
		MPI_Barrier(MPI_COMM_WORLD);
	}
}

/* Shows `owner` runs of RUN ints, one in every `slots` runs. */
static void view_runs(MPI_File file, int owner, int slots)
{
	MPI_Datatype runs;

	MPI_Type_vector(SHARE / RUN, RUN, slots * RUN, MPI_INT, &runs);
	MPI_Type_commit(&runs);
	OK(MPI_File_set_view(file, owner * RUN * sizeof(int), MPI_INT, runs, "native", MPI_INFO_NULL));
	MPI_Type_free(&runs);
}

typedef int write_function(MPI_File file, const void *buffer, int count, MPI_Datatype type, MPI_Status *status);

/*
 * Independent writes are sieved: lock, read, patch, write. Collective ones go through aggregators, which with a spare
 * slot read, patch and write with no lock. What was there before must survive in that slot.
 */
static void interleave(const char *name, write_function *writer, int spare_slots)
{
	const long count = SHARE / RUN * RUN;
	MPI_File file = open_new(name, MPI_MODE_RDWR);
	int *values = make_values(rank, nr_ranks, count);

	if (spare_slots) {
		/* Past the end of a file, libraries fill the gaps with whatever their buffer held. */
		OK(MPI_File_set_size(file, (nr_ranks + spare_slots) * SHARE * sizeof(int)));
		write_share(file, next_rank());
	}
	MPI_Barrier(MPI_COMM_WORLD);
	view_runs(file, rank, nr_ranks + spare_slots);
	OK(writer(file, values, count, MPI_INT, MPI_STATUS_IGNORE));
	MPI_Barrier(MPI_COMM_WORLD);
	view_runs(file, next_rank(), nr_ranks + spare_slots);
	OK(MPI_File_read_all(file, values, count, MPI_INT, MPI_STATUS_IGNORE));
	check_values(values, next_rank(), nr_ranks, count);
	OK(MPI_File_close(&file));
	free(values);
}

/* Collective, with gaps, but not interleaved: the library falls back to independent writes under locks. */
static void collective_apart(void)
{
	MPI_File file = open_new("apart", MPI_MODE_WRONLY);
	int *values = make_values(rank, nr_ranks, 100 * RUN);

	write_share(file, rank);
	MPI_Barrier(MPI_COMM_WORLD);
	view_runs(file, rank * 200, 2);
	OK(MPI_File_write_all(file, values, 100 * RUN, MPI_INT, MPI_STATUS_IGNORE));
	OK(MPI_File_close(&file));
	free(values);
}

/* All ranks write the same range, across a chunk's end; a read must show one rank's write only. */
static void atomic_mode(void)
{
	static int values[SHARE * 2];
	MPI_File file = open_new("atomic", MPI_MODE_RDWR | MPI_MODE_DELETE_ON_CLOSE);

	OK(MPI_File_set_atomicity(file, 1));
	for (int round = 0; round < 4; round++) {
		for (long i = 0; i < SHARE * 2; i++)
			values[i] = value_at(round * nr_ranks + rank);
		OK(MPI_File_write_at(file, 0, values, SHARE * 2, MPI_INT, MPI_STATUS_IGNORE));
		OK(MPI_File_read_at(file, 0, values, SHARE * 2, MPI_INT, MPI_STATUS_IGNORE));
		for (long i = 0; i < SHARE * 2; i++)
			CHECK(values[i] == values[0]);
	}
	OK(MPI_File_close(&file));
}

/* The pointer is a counter in a hidden file. Records land in any order, so they are counted, then put in order. */
static void shared_pointer(void)
{
	const int each = 40, all = each * nr_ranks;
	MPI_File file = open_new("shared", MPI_MODE_RDWR);
	int *records = calloc(all, sizeof(int)), *seen = calloc(all, sizeof(int));

	CHECK(records && seen);
	for (int i = rank; i < all; i += nr_ranks)
		OK(MPI_File_write_shared(file, &i, 1, MPI_INT, MPI_STATUS_IGNORE));
	check_size(file, all * sizeof(int));
	OK(MPI_File_read_at_all(file, 0, records, all, MPI_INT, MPI_STATUS_IGNORE));
	for (int i = 0; i < all; i++)
		CHECK(records[i] >= 0 && records[i] < all && seen[records[i]]++ == 0);
	MPI_Barrier(MPI_COMM_WORLD);
	OK(MPI_File_seek_shared(file, 0, MPI_SEEK_SET));
	for (int i = rank; i < all; i += nr_ranks)
		OK(MPI_File_write_ordered(file, &i, 1, MPI_INT, MPI_STATUS_IGNORE));
	OK(MPI_File_close(&file));
	free(records);
	free(seen);
}

static void sizes(void)
{
	const MPI_Offset full = nr_ranks * SHARE * sizeof(int);
	MPI_File file = open_new("sized", MPI_MODE_RDWR);

	write_share(file, rank);
	check_size(file, full);
	check_share(file, next_rank());
	MPI_Barrier(MPI_COMM_WORLD);
#ifdef MPICH /* With Open MPI 4.1 the next resizing fails after this call, on a local disk too. */
	OK(MPI_File_preallocate(file, full + 5001));
	check_size(file, full + 5001);
	check_share(file, next_rank());
	MPI_Barrier(MPI_COMM_WORLD);
#endif
	OK(MPI_File_set_size(file, 1001));
	check_size(file, 1001);
	OK(MPI_File_set_size(file, full + 77));
	check_size(file, full + 77);
	if (rank)
		write_share(file, nr_ranks - rank);
	OK(MPI_File_sync(file));
	OK(MPI_File_close(&file));
}

void run_cases(void)
{
	delete_and_create();
	interleave("sieved", MPI_File_write, 0);
	interleave("collective", MPI_File_write_all, 0);
	interleave("collective-with-holes", MPI_File_write_all, 1);
	collective_apart();
	atomic_mode();
	shared_pointer();
	sizes();
}
