/* `stagectl doctor`: what this host allows, and what to do about what it does not. */
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "tools/stagectl/command.h"
#include "tools/stagectl/doctor/doctor.h"
#include "tools/stagectl/report/model.h"

enum {
	DOCTOR_STORE,
	DOCTOR_MOUNT,
	DOCTOR_JSON,
};

static const char *const verdict_names[] = { "ok", "note", "warning", "failed" };

static struct {
	json_t *candidates[2]; /* by option */
	json_t *findings;
	size_t nr_failed;
	bool as_json;
} doctor;

json_t *finding(const char *check, enum verdict verdict, const char *advice, const char *format, ...)
{
	va_list args;
	json_t *row;
	char *text;

	va_start(args, format);
	if (vasprintf(&text, format, args) < 0)
		abort();
	va_end(args);
	row = json_pack("{s:s, s:s, s:o, s:o}", "check", check, "status", verdict_names[verdict], "text",
			json_bytes(text), "advice", json_bytes(advice));
	free(text);
	json_array_append_new(doctor.findings, row);
	doctor.nr_failed += verdict == VERDICT_FAILED;
	return row;
}

static int take_option(size_t index, const char *value)
{
	if (index == DOCTOR_JSON) {
		doctor.as_json = true;
		return 0;
	}
	if (!*value)
		return usage_error("--%s needs a directory", doctor_command.options[index].name);
	if (!doctor.candidates[index])
		doctor.candidates[index] = json_array();
	json_array_append_new(doctor.candidates[index], json_bytes(value));
	return 0;
}

/* Returns the store that passthrough is to be tried on. */
static char *check_stores(void)
{
	char *first = doctor.candidates[DOCTOR_STORE] ? NULL : check_default_stores();
	json_t *candidate;
	size_t i;

	json_array_foreach(doctor.candidates[DOCTOR_STORE], i, candidate) {
		char *typed = json_bytes_dup(candidate), *usable = check_store(typed, NULL);

		if (first)
			free(usable);
		else
			first = usable;
		free(typed);
	}
	return first;
}

static void check_all(void)
{
	char *store = check_stores();
	bool mounts = check_fuse(store, doctor.candidates[DOCTOR_MOUNT] != NULL);
	json_t *candidate;
	size_t i;

	json_array_foreach(doctor.candidates[DOCTOR_MOUNT], i, candidate) {
		char *typed = json_bytes_dup(candidate);

		check_mount_point(typed, mounts, store);
		free(typed);
	}
	check_io_uring();
	check_fabric();
	check_limits();
	free(store);
}

static void print_member(const char *head, const json_t *row, const char *key)
{
	char *text = text_shown(json_object_get(row, key));

	if (*text)
		print_wrapped(stdout, head, text);
	free(text);
}

static void print_findings(const json_t *result)
{
	char *host = text_shown(json_object_get(result, "host")), head[64];
	const json_t *row;
	size_t i;

	printf("StageFS %s on %s, Linux %s\n\n", STAGEFS_VERSION, host, json_get_word(result, "kernel"));
	free(host);
	json_array_foreach(doctor.findings, i, row) {
		snprintf(head, sizeof(head), "%-8s %-14s ", json_get_word(row, "status"), json_get_word(row, "check"));
		print_member(head, row, "text");
		snprintf(head, sizeof(head), "%-23s -> ", "");
		print_member(head, row, "advice");
	}
}

static int run_doctor(int argc, char **argv)
{
	struct utsname system = { 0 };
	json_t *result;

	if (argc)
		return usage_error("'doctor' takes no operand such as '%s'; name directories with --store and --mount",
				   argv[0]);
	doctor.findings = json_array();
	check_all();
	uname(&system);
	result = json_pack("{s:s, s:o, s:o, s:b, s:o}", "version", STAGEFS_VERSION, "host", json_bytes(system.nodename),
			   "kernel", json_bytes(system.release), "ok", !doctor.nr_failed, "checks", doctor.findings);
	if (doctor.as_json)
		json_print(stdout, result);
	else
		print_findings(result);
	json_decref(result);
	if (doctor.nr_failed)
		return failure("%zu check%s failed", doctor.nr_failed, doctor.nr_failed == 1 ? "" : "s");
	return EXIT_DONE;
}

static const struct command_option options[] = {
	[DOCTOR_STORE] = { "store", "DIR", "check this store, not those that 'up' would try; may be repeated" },
	[DOCTOR_MOUNT] = { "mount", "DIR", "check this mount point; may be repeated" },
	[DOCTOR_JSON] = { "json", NULL, "print one JSON object" },
	{ 0 },
};

const struct command doctor_command = {
	.name = "doctor",
	.operands = "[--store DIR]... [--mount DIR]... [--json]",
	.summary = "Check what this host allows, and say what to do about the rest.",
	.details = "It looks at stores, FUSE, namespaces, passthrough, io_uring, fabric providers and limits, on this\n"
		   "host alone: run it on a compute node. It mounts a temporary directory for an instant. The exit\n"
		   "status is 1 if a check failed, which means that no job would start.\n",
	.examples = "  stagectl doctor\n"
		    "  srun -N1 stagectl doctor --store /nvme --mount /tmp/bb\n",
	.options = options,
	.take_option = take_option,
	.run = run_doctor,
};
