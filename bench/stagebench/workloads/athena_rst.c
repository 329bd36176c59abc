/*
 * Athena++'s restart file, through MPI-IO at explicit offsets: parameter text, a header, a list of the blocks, and
 * the blocks. All of it is the pattern of its offset, so any number of ranks can read it.
 */
#include <string.h>
#include <sys/stat.h>

#include "bench/stagebench/workloads/athena.h"

#define TEXT_BYTES 6501 /* real ones have 6 to 7 KB; an odd length leaves nothing after it aligned */
#define TEXT_CALL_BYTES 4096
#define FIELD_BYTES 124
#define HEADER_BYTES (TEXT_BYTES + FIELD_BYTES)
#define ENTRY_BYTES 40
#define GHOST_CELLS 4

int64_t rst_block_bytes(const struct mesh *mesh)
{
	int64_t g = mesh->side + GHOST_CELLS;

	return 8 * (5 * g * g * g + 3 * g * g * (g + 1));
}

static int64_t block_offset(const struct mesh *mesh, int64_t block)
{
	return HEADER_BYTES + ENTRY_BYTES * mesh->nr_blocks + block * rst_block_bytes(mesh);
}

static void name_rst(struct bench_file *file, const struct mesh *mesh, int64_t number)
{
	if (number == RST_FINAL)
		file_name(file, number, "%s.final.rst", mesh->id);
	else
		file_name(file, number, "%s.%05" PRId64 ".rst", mesh->id, number);
}

void rst_claim(const struct mesh *mesh, int64_t number)
{
	struct bench_file file;

	name_rst(&file, mesh, number);
	file_claim(&file);
}

int64_t rst_blocks_in_file(const struct mesh *mesh)
{
	int64_t each = ENTRY_BYTES + rst_block_bytes(mesh);
	struct bench_file file;
	struct stat st;

	name_rst(&file, mesh, 0);
	if (stat(file.path, &st))
		run_fail_errno("open", file.path);
	if (st.st_size <= HEADER_BYTES || (st.st_size - HEADER_BYTES) % each)
		run_fail("wrong size of %s: it ends at offset %" PRId64 ", inside a block of --block-size %" PRId64,
			 file.path, (int64_t)st.st_size, mesh->side);
	return (st.st_size - HEADER_BYTES) / each;
}

static void write_header(const struct bench_file *file, MPI_File handle)
{
	static const int calls[] = { TEXT_BYTES, 4, 4, 88, 8, 8, 4, 8 };
	char header[HEADER_BYTES];
	int64_t offset = 0;

	file_fill(file, 0, header, sizeof(header));
	for (size_t i = 0; i < COUNT_OF(calls); offset += calls[i++])
		mpiio_write_at(file, handle, offset, header + offset, calls[i], false);
}

double rst_write(const struct mesh *mesh, const struct athena_share *share, int64_t number)
{
	int64_t each = rst_block_bytes(mesh), list_offset = HEADER_BYTES + ENTRY_BYTES * share->first;
	char *list = mesh->buffer + share->count * each;
	struct bench_file file;
	MPI_File handle;

	name_rst(&file, mesh, number);
	file_fill(&file, block_offset(mesh, share->first), mesh->buffer, share->count * each);
	file_fill(&file, list_offset, list, ENTRY_BYTES * share->count);

	phase_start();
	MPI_File_delete(file.path, MPI_INFO_NULL); /* on every rank, as in Athena++; the name is free, so it fails */
	handle = mpiio_open(&file, share->comm, MPI_MODE_WRONLY | MPI_MODE_CREATE);
	if (run.rank == 0)
		write_header(&file, handle);
	mpiio_write_at(&file, handle, list_offset, list, ENTRY_BYTES * share->count, true);
	for (int64_t i = 0; i < share->count; i++)
		mpiio_write_at(&file, handle, block_offset(mesh, share->first + i), mesh->buffer + i * each, each,
			       i < share->fewest);
	mpiio_close(&file, handle, true);
	return phase_end("rst write", share->count * (each + ENTRY_BYTES) + (run.rank == 0 ? HEADER_BYTES : 0),
			 run.rank == 0);
}

static void read_checked(const struct bench_file *file, MPI_File handle, int64_t offset, char *data, int64_t bytes)
{
	mpiio_read_at(file, handle, offset, data, bytes, false);
	file_check(file, offset, data, bytes);
}

static void read_header(const struct bench_file *file, MPI_File handle, const struct mesh *mesh, char *list)
{
	char piece[TEXT_CALL_BYTES];

	for (int64_t offset = 0; offset < TEXT_BYTES; offset += TEXT_CALL_BYTES)
		read_checked(file, handle, offset, piece, TEXT_CALL_BYTES);
	read_checked(file, handle, TEXT_BYTES, piece, FIELD_BYTES);
	read_checked(file, handle, HEADER_BYTES, list, ENTRY_BYTES * mesh->nr_blocks);
}

void rst_read(const struct mesh *mesh, const struct athena_share *share, int64_t number)
{
	int64_t each = rst_block_bytes(mesh), bytes = share->count * each;
	struct bench_file file;

	name_rst(&file, mesh, number);
	memset(mesh->buffer, 0, (size_t)(bytes + ENTRY_BYTES * mesh->nr_blocks));

	phase_start();
	if (share->comm != MPI_COMM_NULL) {
		MPI_File handle = mpiio_open(&file, share->comm, MPI_MODE_RDONLY);

		if (run.rank == 0)
			read_header(&file, handle, mesh, mesh->buffer + bytes);
		for (int64_t i = 0; i < share->count; i++)
			mpiio_read_at(&file, handle, block_offset(mesh, share->first + i), mesh->buffer + i * each,
				      each, i < share->fewest);
		mpiio_close(&file, handle, false);
	}
	phase_end("rst read", bytes + (run.rank == 0 ? block_offset(mesh, 0) : 0), run.rank == 0);

	file_check(&file, block_offset(mesh, share->first), mesh->buffer, bytes);
	if (run.rank == 0)
		file_check_size(&file, block_offset(mesh, mesh->nr_blocks));
}
