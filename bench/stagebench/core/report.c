/* Prints results. The JSON is an interface: fields may be added, and none changes its meaning within a format. */
#include "bench/stagebench/core/report.h"

#include <hdf5.h>
#include <inttypes.h>
#include <locale.h>
#include <mntent.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#include "bench/stagebench/core/files.h"
#include "bench/stagebench/core/results.h"

#define JSON_FORMAT 1
#define MIB 1048576.0

struct spread {
	double min, median, max;
};

static const struct {
	const char *word, *sentence;
} caches[] = {
	[CACHE_NO_READS] = { "no-reads", "none" },
	[CACHE_BYPASSED] = { "bypassed", "O_DIRECT, past the client's cache" },
	[CACHE_OTHER_NODE] = { "other-node",
			       "on another node than the writer; only a server's cache could serve them" },
	[CACHE_EARLIER_RUN] = { "earlier-run", "of an earlier run's files, which may still be in a cache" },
	[CACHE_SAME_NODE] = { "same-node", "on the node that wrote, so they may come from its cache" },
};

static struct {
	char type[64], mount[PATH_MAX];
	char mpi[MPI_MAX_LIBRARY_VERSION_STRING], hdf5[32];
	int64_t checked_bytes;
} facts = { .type = "unknown" };

/* The mount table has the full type ("fuse.glusterfs"); statfs() calls every FUSE file system the same. */
void report_find_file_system(void)
{
	char path[PATH_MAX];
	struct mntent *entry;
	FILE *table;

	*facts.mount = '\0';
	if (run.rank != 0 || !realpath(run.dir, path))
		return;
	table = setmntent("/proc/self/mounts", "r");
	if (!table)
		return;
	while ((entry = getmntent(table))) {
		size_t length = strlen(entry->mnt_dir);

		/* A later mount on the path hides an earlier one. */
		if (strncmp(path, entry->mnt_dir, length) != 0 || (length > 1 && path[length] && path[length] != '/'))
			continue;
		if (length == 1 && strlen(facts.mount) > 1)
			continue;
		snprintf(facts.type, sizeof(facts.type), "%s", entry->mnt_type);
		snprintf(facts.mount, sizeof(facts.mount), "%s", entry->mnt_dir);
	}
	endmntent(table);
}

static void find_versions(void)
{
	unsigned major, minor, release;
	int length;

	MPI_Get_library_version(facts.mpi, &length);
	facts.mpi[strcspn(facts.mpi, ",\n")] = '\0';
	for (char *at = facts.mpi; (at = strchr(at, '\t'));)
		*at = ' ';
	H5get_libversion(&major, &minor, &release);
	snprintf(facts.hdf5, sizeof(facts.hdf5), "%u.%u.%u", major, minor, release);
}

void report_version(void)
{
	find_versions();
	printf("stagebench %s\n%s\nHDF5 %s\n", STAGEFS_VERSION, facts.mpi, facts.hdf5);
}

static int by_value(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Sorts the values, one for each repeat. */
static struct spread spread_of(double *values)
{
	size_t count = (size_t)run.repeats;

	qsort(values, count, sizeof(double), by_value);
	return (struct spread){ values[0], (values[(count - 1) / 2] + values[count / 2]) / 2, values[count - 1] };
}

enum quantity {
	SECONDS,
	RATE,
	BYTES,
	OPERATIONS
};

static struct spread phase_spread(const struct phase *phase, enum quantity quantity)
{
	double *values = run_alloc((size_t)run.repeats, sizeof(double));
	struct spread spread;

	for (int i = 0; i < run.repeats; i++) {
		const struct sample *s = &phase->samples[i];
		double amount = phase->by_operations ? (double)s->operations : (double)s->bytes / MIB;
		double all[] = { s->seconds, s->seconds > 0 ? amount / s->seconds : 0, (double)s->bytes,
				 (double)s->operations };

		values[i] = all[quantity];
	}
	spread = spread_of(values);
	free(values);
	return spread;
}

static const char *phase_unit(const struct phase *phase)
{
	return phase->by_operations ? "ops/s" : "MiB/s";
}

static void text_settings(const struct setting *const *tables)
{
	printf("settings:");
	for (; *tables; tables++) {
		for (const struct setting *s = *tables; s->help; s++) {
			const char *value = s->name && s->value != &run.dir_template ? options_value(s) : NULL;

			if (value && s->type == SET_FLAG && *(bool *)s->value)
				printf(" %s", s->name);
			else if (value && s->type != SET_FLAG && strcmp(value, "0") != 0)
				printf(" %s=%s", s->name, value);
		}
	}
	putchar('\n');
}

static void text_phases(void)
{
	printf("\n%-18s %11s %11s %10s %12s", "phase", "MiB", "operations", "seconds",
	       run.repeats > 1 ? "median" : "rate");
	if (run.repeats > 1)
		printf("       %12s %12s", "minimum", "maximum");
	putchar('\n');
	for (const struct phase *phase = results.phases; phase < results.phases + results.nr_phases; phase++) {
		struct spread rate = phase_spread(phase, RATE);

		printf("%-18s %11.2f %11.0f %10.4f %12.1f %s", phase->name, phase_spread(phase, BYTES).median / MIB,
		       phase_spread(phase, OPERATIONS).median, phase_spread(phase, SECONDS).median, rate.median,
		       phase_unit(phase));
		if (run.repeats > 1)
			printf(" %12.1f %12.1f", rate.min, rate.max);
		putchar('\n');
	}
	putchar('\n');
}

static void print_text(const struct setting *const *tables, const struct preset *preset)
{
	printf("stagebench %s in %s (%s): %d rank%s on %d node%s\n", run.workload, run.dir_template, facts.type,
	       run.nr_ranks, run.nr_ranks == 1 ? "" : "s", run.nr_nodes, run.nr_nodes == 1 ? "" : "s");
	if (preset)
		printf("preset %s: %s\n", preset->name, preset->help);
	text_settings(tables);
	text_phases();
	for (int i = 0; i < results.nr_metrics; i++) {
		struct spread value = spread_of(results.metrics[i].samples);

		printf("%s: %.4g", results.metrics[i].label, value.median);
		if (run.repeats > 1)
			printf(" (%.4g to %.4g)", value.min, value.max);
		putchar('\n');
	}
	if (results.cut_short)
		printf("The deadline cut a phase short; amounts are those reached.\n");
	if (!run.read_only)
		printf("Writes: %s.\n", run.fsync ? "flushed, within the time" : "not flushed (no --fsync)");
	printf("Reads: %s.\n", caches[results.cache].sentence);
	printf("Checked: %" PRId64 " bytes%s.\n", facts.checked_bytes, facts.checked_bytes ? ", all correct" : "");
}

/* File names need not be UTF-8, and JSON must: a stray byte becomes U+FFFD. */
static void json_string(const char *text)
{
	locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL), before = uselocale(utf8);

	putchar('"');
	while (*text) {
		mbstate_t state = { 0 };
		wchar_t code;
		size_t length = mbrtowc(&code, text, strlen(text), &state);

		if (length > 4 || code > 0x10ffff) {
			length = 1;
			fputs("\\ufffd", stdout);
		} else if (code < ' ' || code == '"' || code == '\\') {
			printf("\\u%04x", (unsigned)code);
		} else {
			fwrite(text, 1, length, stdout);
		}
		text += length;
	}
	putchar('"');
	uselocale(before);
	if (utf8)
		freelocale(utf8);
}

static void json_field(const char *before, const char *name, const char *text)
{
	printf("%s\"%s\": ", before, name);
	if (text)
		json_string(text);
	else
		fputs("null", stdout);
}

static void json_spread(const char *before, const char *name, struct spread s)
{
	printf("%s\"%s\": {\"min\": %.9g, \"median\": %.9g, \"max\": %.9g}", before, name, s.min, s.median, s.max);
}

static void json_parameters(const struct setting *const *tables)
{
	const char *before = "";

	printf(",\n \"parameters\": {");
	for (; *tables; tables++) {
		for (const struct setting *s = *tables; s->help; s++) {
			const char *value = options_value(s);

			if (!s->name || !s->value)
				continue;
			if (value && s->type == SET_TRIPLE)
				printf("%s\"%s\": [%s]", before, s->name, value);
			else if (value && s->type <= SET_SECONDS)
				printf("%s\"%s\": %s", before, s->name, value);
			else
				json_field(before, s->name, value);
			before = ", ";
		}
	}
	putchar('}');
}

static void json_phase(const struct phase *phase)
{
	json_field("\n  {", "name", phase->name);
	json_field(", ", "unit", phase_unit(phase));
	printf(", \"bytes\": %.0f, \"operations\": %.0f", phase_spread(phase, BYTES).median,
	       phase_spread(phase, OPERATIONS).median);
	json_spread(",\n   ", "rate", phase_spread(phase, RATE));
	json_spread(",\n   ", "seconds", phase_spread(phase, SECONDS));
	printf(",\n   \"samples\": [");
	for (int i = 0; i < run.repeats; i++) {
		const struct sample *s = &phase->samples[i];

		printf("%s{\"seconds\": %.9g, \"wall_seconds\": %.9g, \"bytes\": %" PRId64 ", \"operations\": %" PRId64
		       "}",
		       i ? ", " : "", s->seconds, s->wall_seconds, s->bytes, s->operations);
	}
	printf("]}");
}

static void print_json(const struct setting *const *tables, const struct preset *preset)
{
	printf("{\"format\": %d", JSON_FORMAT);
	json_field(", ", "version", STAGEFS_VERSION);
	json_field(", ", "workload", run.workload);
	json_field(", ", "preset", preset ? preset->name : NULL);
	json_field(", ", "preset_note", preset ? preset->help : NULL);
	json_parameters(tables);
	printf(",\n \"ranks\": %d, \"nodes\": %d, \"hosts\": [", run.nr_ranks, run.nr_nodes);
	for (int host = 0; host < run.nr_hosts; host++) {
		fputs(host ? ", " : "", stdout);
		json_string(run_host_name(host));
	}
	json_field("],\n \"file_system\": {", "type", facts.type);
	json_field(", ", "mount", facts.mount);
	json_field("},\n \"libraries\": {", "mpi", facts.mpi);
	json_field(", ", "hdf5", facts.hdf5);
	json_field("},\n ", "read_cache", caches[results.cache].word);
	printf(", \"flushed\": %s, \"cut_short\": %s, \"checked_bytes\": %" PRId64 ",\n \"phases\": [",
	       run.fsync && !run.read_only ? "true" : "false", results.cut_short ? "true" : "false",
	       facts.checked_bytes);
	for (int i = 0; i < results.nr_phases; i++) {
		fputs(i ? "," : "", stdout);
		json_phase(&results.phases[i]);
	}
	printf("],\n \"metrics\": {");
	for (int i = 0; i < results.nr_metrics; i++)
		json_spread(i ? ", " : "", results.metrics[i].name, spread_of(results.metrics[i].samples));
	printf("}}\n");
}

void report_print(const struct setting *const *tables, const struct preset *preset)
{
	int64_t checked = files_checked_bytes();

	results.cache = (enum read_cache)run_max(results.cache);
	results.cut_short = run_max(results.cut_short);
	MPI_Reduce(&checked, &facts.checked_bytes, 1, MPI_INT64_T, MPI_SUM, 0, MPI_COMM_WORLD);
	if (run.rank != 0)
		return;
	find_versions();
	(run.json ? print_json : print_text)(tables, preset);
	if (fflush(stdout) || ferror(stdout))
		run_fail_errno("write", "the results");
}
