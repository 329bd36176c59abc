/* stagebench: picks the workload, reads its options, repeats it and reports. It knows no particular file system. */
#include <stdlib.h>
#include <string.h>

#include "bench/stagebench/core/report.h"
#include "bench/stagebench/core/workload.h"

/* WORKLOADS comes from the table in meson.build. */
#define X(name) extern const struct workload name##_workload;
WORKLOADS
#undef X

static const struct {
	const char *name;
	const struct workload *workload;
} workloads[] = {
#define X(name) { #name, &name##_workload },
	WORKLOADS
#undef X
};

static const struct setting common_settings[] = {
	OPT_WORD(SET_TEXT, "dir", 0, &run.dir_template, "DIR", "where to work; {rank} and {node} are filled in"),
	OPT_COUNT("nodes", 0, &run.nodes, 1, INT_MAX, "a rank's node is its number modulo N, not its host"),
	OPT_FLAG("fsync", 0, &run.fsync, "flush each file before closing it, within the time"),
	OPT_FLAG("shift", 0, &run.shift, "read what a rank on the next node wrote"),
	OPT_COUNT("repeat", 0, &run.repeats, 1, 100000, "times to run; gives minimum, median and maximum"),
	OPT_FLAG("keep", 0, &run.keep, "leave the files"),
	OPT_FLAG("write-only", 0, &run.write_only, "do not read back"),
	OPT_FLAG("read-only", 0, &run.read_only, "read and check what an earlier run with --keep left"),
	OPT_FLAG("overwrite", 0, &run.overwrite, "replace files that have the workload's names"),
	OPT_COUNT("seed", 0, &run.seed, 0, UINT32_MAX, "changes the data and the random orders"),
	OPT_SIZE("touch-memory", 0, &run.touch_bytes, 0, 1LL << 40,
		 "memory that each rank uses and frees before a repeat; for virtual machines"),
	OPT_FLAG("dry-run", 0, &run.dry_run, "only check the options against the ranks"),
	OPT_FLAG("json", 0, &run.json, "print the results as JSON"),
	{ 0 },
};

static void print_overview(void)
{
	printf("Usage: [mpiexec -n RANKS] stagebench WORKLOAD --dir DIR [OPTION]...\n"
	       "Times the I/O of a benchmark or an application on any file system, and checks every byte read.\n\n"
	       "Workloads ('stagebench WORKLOAD --help' lists their own options):\n");
	for (size_t i = 0; i < COUNT_OF(workloads); i++)
		printf("  %-8s %s\n", workloads[i].name, workloads[i].workload->summary);
	printf("\nOptions of every workload:\n");
	options_print(common_settings);
	printf("\nExample:\n  mpiexec -n 8 stagebench athena --dir /tmp/bb/run --preset reference\n");
	printf("\nExit status: 0 on success, 1 for an I/O error or wrong data, 2 for a wrong command line.\n");
}

static void print_help(const struct workload *workload)
{
	printf("Usage: [mpiexec -n RANKS] stagebench %s --dir DIR [OPTION]...\n%s.\n\nOptions (and defaults):\n",
	       run.workload, workload->summary);
	options_print(workload->settings);
	if (workload->application)
		options_print(app_settings);
	printf("\nOptions of every workload:\n");
	options_print(common_settings);
	printf("\n--preset NAME stands for these options; others that you give change them:\n");
	for (const struct preset *preset = workload->presets; preset->name; preset++)
		printf("  %-12s %s\n  %-12s %s\n", preset->name, preset->help, "", preset->words);
	printf("\nSizes are in units of 1024 (4k, 1.5G). Times are seconds, or carry a unit (20ms, 2m).\n");
	printf("\nExample:\n  mpiexec -n 8 stagebench %s --dir /tmp/bb/run --preset %s\n", run.workload,
	       workload->presets->name);
}

static const struct workload *find_workload(const char *name)
{
	for (size_t i = 0; i < COUNT_OF(workloads); i++)
		if (strcmp(workloads[i].name, name) == 0)
			return workloads[i].workload;
	run_refuse("there is no workload '%s'", name);
}

/* Another MPI's launcher starts unrelated one-rank jobs, which would report a false figure each. */
static void check_launcher(void)
{
	static const char *const sizes[] = { "OMPI_COMM_WORLD_SIZE", "PMI_SIZE" };

	for (size_t i = 0; run.nr_ranks == 1 && i < COUNT_OF(sizes); i++) {
		const char *size = getenv(sizes[i]);

		if (size && strtol(size, NULL, 10) > 1)
			run_fail("the launcher started %s ranks, but MPI sees one; use the launcher of the MPI that "
				 "'stagebench --version' names, such as mpiexec.mpich",
				 size);
	}
}

/* Returns false if there is no such test. */
static bool plan(const struct workload *workload, int test)
{
	if (workload->choose_test ? !workload->choose_test(test) : test > 0)
		return false;
	if (workload->choose_dir)
		workload->choose_dir();
	if (!run.dir_template)
		run_refuse("say where to work, with --dir DIR");
	if (run.read_only && run.write_only)
		run_refuse("--read-only and --write-only leave nothing to do");
	run_start_mpi();
	check_launcher();
	run_place_ranks();
	workload->plan();
	return true;
}

static void run_repeats(const struct workload *workload)
{
	files_open_dir();
	report_find_file_system();
	for (run.repeat = 0; run.repeat < run.repeats; run.repeat++) {
		run.generation = run.read_only || run.names_differ ? 0 : run.repeats - 1 - run.repeat;
		run_touch_memory();
		workload->repeat();
		if (!run.keep || (run.repeat < run.repeats - 1 && !run.names_differ))
			files_remove();
	}
}

int main(int argc, char **argv)
{
	const struct setting *tables[4] = { common_settings };
	const struct workload *workload;
	const struct preset *preset;
	int nr_tests = 0;

	if (argc < 2)
		run_refuse("name a workload");
	if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
		print_overview();
		return 0;
	}
	if (strcmp(argv[1], "--version") == 0) {
		report_version();
		return 0;
	}
	workload = find_workload(argv[1]);
	run.workload = argv[1];
	tables[1] = workload->settings;
	tables[2] = workload->application ? app_settings : NULL;
	if (!options_parse(argc - 1, argv + 1, tables, workload->presets, &preset)) {
		print_help(workload);
		return 0;
	}
	/* A mistake in a late test is found before the first has run. */
	while (plan(workload, nr_tests))
		nr_tests++;
	for (int test = 0; test < nr_tests && !run.dry_run; test++) {
		if (workload->choose_test)
			plan(workload, test);
		if (test > 0 && run.rank == 0 && !run.json)
			putchar('\n');
		run_repeats(workload);
		report_print(tables, preset);
		results_forget();
		files_forget();
	}
	MPI_Finalize();
	return 0;
}
