/* Record variables in netCDF-4 and PnetCDF, where rank 0 fills, moves or counts what the other ranks write. */
#include "ranks.h"

#include <netcdf.h>
#include <netcdf_par.h>
#include <pnetcdf.h>
#include <stdlib.h>

#define SHARE 30011L
#define NR_RECORDS 4

static long first_of(long record, int owner)
{
	return (record * nr_ranks + owner) * SHARE;
}

static void netcdf4(void)
{
	const size_t count[] = { 1, SHARE };
	int file, dimensions[2], variable;

	OK(nc_create_par("netcdf4.nc", NC_NETCDF4, MPI_COMM_WORLD, MPI_INFO_NULL, &file));
	OK(nc_def_dim(file, "time", NC_UNLIMITED, &dimensions[0]));
	OK(nc_def_dim(file, "x", nr_ranks * SHARE, &dimensions[1]));
	OK(nc_def_var(file, "data", NC_INT, 2, dimensions, &variable));
	OK(nc_enddef(file));
	OK(nc_var_par_access(file, variable, NC_COLLECTIVE));
	for (long record = 0; record < NR_RECORDS; record++) {
		const size_t own[] = { record, rank * SHARE }, next[] = { record, next_rank() * SHARE };
		int *values = make_values(first_of(record, rank), 1, SHARE);

		OK(nc_put_vara_int(file, variable, own, count, values));
		MPI_Barrier(MPI_COMM_WORLD);
		OK(nc_get_vara_int(file, variable, next, count, values));
		check_values(values, first_of(record, next_rank()), 1, SHARE);
		free(values);
	}
	OK(nc_close(file));
}

static void pnetcdf(void)
{
	static const char long_text[9000] = "makes the header grow, so that the records must move";
	static int back[SHARE];
	const MPI_Offset count[] = { 1, SHARE };
	int file, dimensions[2], variable;

	OK(ncmpi_create(MPI_COMM_WORLD, "pnetcdf.nc", NC_64BIT_DATA, MPI_INFO_NULL, &file));
	OK(ncmpi_def_dim(file, "time", NC_UNLIMITED, &dimensions[0]));
	OK(ncmpi_def_dim(file, "x", nr_ranks * SHARE, &dimensions[1]));
	OK(ncmpi_def_var(file, "data", NC_INT, 2, dimensions, &variable));
	OK(ncmpi_enddef(file));
	for (long record = 0; record < NR_RECORDS; record++) {
		const MPI_Offset own[] = { record, rank * SHARE };
		int *values = make_values(first_of(record, rank), 1, SHARE);

		OK(ncmpi_put_vara_int_all(file, variable, own, count, values));
		free(values);
	}
	OK(ncmpi_redef(file));
	OK(ncmpi_put_att_text(file, NC_GLOBAL, "history", sizeof(long_text), long_text));
	OK(ncmpi_enddef(file));
	MPI_Barrier(MPI_COMM_WORLD);
	for (long record = 0; record < NR_RECORDS; record++) {
		const MPI_Offset next[] = { record, next_rank() * SHARE };

		OK(ncmpi_get_vara_int_all(file, variable, next, count, back));
		check_values(back, first_of(record, next_rank()), 1, SHARE);
	}
	OK(ncmpi_close(file));
}

void run_cases(void)
{
	netcdf4();
	pnetcdf();
}
