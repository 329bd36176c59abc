#include "fs/cluster/options.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "fs/cluster/address.h"
#include "fs/cluster/launcher.h"

#define OPTION_ROW(id, name, value, again, help) { name, again },
static const struct {
	const char *name;
	bool needed_again;
} rows[] = { JOB_OPTIONS(OPTION_ROW) };

const char *option_name(enum job_option option)
{
	return rows[option].name;
}

/* These return NULL, or what would have been right. */

static const char *read_nodes(struct job_options *options, const char *value)
{
	uint64_t count;

	_Static_assert(JOB_MAX_LOCAL_NODES == 1000, "the message names this limit");
	if (parse_count(value, JOB_MAX_LOCAL_NODES, &count) != 0 || count == 0)
		return "give a number from 1 to 1000";
	options->nr_local_nodes = (uint32_t)count;
	return NULL;
}

static const char *read_capacity(struct job_options *options, const char *value)
{
	options->capacity_bytes = 0;
	options->capacity_share = 0;
	if (parse_share(value, &options->capacity_share) == 0 ||
	    (parse_size(value, &options->capacity_bytes) == 0 && options->capacity_bytes > 0))
		return NULL;
	return "give a size above 0 and below 8E, such as 64M or 1.5T, or a share of the disk up to 100%";
}

static const char *read_cpus(const char *value)
{
	bool cpus[MAX_CPUS];

	_Static_assert(MAX_CPUS == 8192, "the message names this limit");
	return parse_cpus(value, cpus) == 0 ? NULL : "give numbers of cores below 8192, as in 0,1 or 48-51";
}

static const char *read_fan_out(struct job_options *options, const char *value)
{
	uint64_t count = JOB_MAX_NODES;

	if (strcmp(value, "all") != 0 && (parse_count(value, JOB_MAX_NODES, &count) != 0 || count < 2))
		return "give a number from 2 to 65536, or all";
	options->fan_out = (uint32_t)count;
	return NULL;
}

static const char *read_launcher(const char *value)
{
	char **words = words_split(value);
	const char *advice = NULL;

	if (!words)
		advice = "close its quote";
	else if (!words[0] || (launcher_is_whole(value) && is_remote_shell(words[0])))
		advice = "put {host} where the host's name goes, as in 'ssh {host}'";
	words_free(words);
	return advice;
}

static const char *read_value(struct job_options *options, enum job_option option, const char *value)
{
	switch (option) {
	case OPTION_MOUNT:
	case OPTION_STORE:
	case OPTION_LOG:
		return *value ? NULL : "give a directory";
	case OPTION_BACKING:
		return !*value			 ? "give a directory"
		       : strstr(value, "{node}") ? "give one directory for all nodes"
						 : NULL;
	case OPTION_NODES:
		return read_nodes(options, value);
	case OPTION_HOSTS:
		return *value && strcmp(value, "@") != 0 ? NULL : "give a list of hosts, or @FILE";
	case OPTION_LAUNCHER:
		return read_launcher(value);
	case OPTION_NETWORK:
		return network_is_valid(value) ? NULL
					       : "give an interface such as ib0, or a subnet such as 10.1.0.0/16";
	case OPTION_TRANSPORT:
		options->fabric = strcmp(value, "fabric") == 0;
		return options->fabric || strcmp(value, "tcp") == 0 ? NULL : "give tcp or fabric";
	case OPTION_LAYOUT:
		return parse_layout(value, &options->layout) == 0 ? NULL : "give auto, local or stripe";
	case OPTION_COPIES:
		options->copies = strcmp(value, "1") == 0 ? 1 : strcmp(value, "2") == 0 ? 2 : 0;
		return options->copies ? NULL : "give 1 or 2";
	case OPTION_FAN_OUT:
		return read_fan_out(options, value);
	case OPTION_CPUS:
		return read_cpus(value);
	case OPTION_CAPACITY:
		return read_capacity(options, value);
	case OPTION_START_TIMEOUT:
		if (parse_time(value, &options->start_timeout_ns) != 0 || options->start_timeout_ns == 0)
			return "give a time such as 30s or 2m";
		return NULL;
	case OPTION_TIMEOUT:
		if (parse_time(value, &options->timeout_ns) != 0 || options->timeout_ns < JOB_MIN_TIMEOUT_NS ||
		    options->timeout_ns > JOB_MAX_TIMEOUT_NS)
			return "give a time from 200ms to 24h, such as 10s or 2m";
		return NULL;
	default:
		return NULL;
	}
}

static int add_store(struct job_options *options, const char *path, struct reason *why)
{
	for (uint32_t disk = 0; disk < options->nr_stores; disk++)
		if (strcmp(options->stores[disk], path) == 0)
			return reason_set(why, -EINVAL, "--store %.200s is given twice: name each disk once", path);
	if (options->nr_stores == JOB_MAX_DISKS)
		return reason_set(why, -EINVAL, "--store is given too often: a node has at most %d", JOB_MAX_DISKS);
	options->stores[options->nr_stores++] = xstrdup(path);
	return 0;
}

int option_set(struct job_options *options, enum job_option option, const char *value, struct reason *why)
{
	const char *text = value ? value : "", *advice = read_value(options, option, text);

	if (advice)
		return reason_set(why, -EINVAL, "bad --%s '%.200s': %s", rows[option].name, text, advice);
	if (option == OPTION_STORE)
		return add_store(options, text, why);
	if (option == OPTION_EXCLUDE) {
		options->excludes = xrealloc(options->excludes, (options->nr_excludes + 1) * sizeof(char *));
		options->excludes[options->nr_excludes++] = xstrdup(text);
		return 0;
	}
	free(options->text[option]);
	options->text[option] = xstrdup(text);
	return 0;
}

int options_check(const struct job_options *options, struct reason *why)
{
	char *const *text = options->text;

	if (!text[OPTION_MOUNT])
		return reason_set(why, -EINVAL, "--mount is missing: name the directory to mount on");
	if (text[OPTION_NODES] && text[OPTION_HOSTS])
		return reason_set(why, -EINVAL, "give --nodes or --hosts, not both");
	if (text[OPTION_REBUILD] && !text[OPTION_RESUME])
		return reason_set(why, -EINVAL, "--rebuild needs --resume");
	if (options->nr_local_nodes > 1 && !text[OPTION_LAUNCHER] && !strstr(text[OPTION_MOUNT], "{node}"))
		return reason_set(
			why, -EINVAL,
			"%u nodes on one host need a mount point each: put {node} in --mount, as in '%.200s{node}'",
			options->nr_local_nodes, text[OPTION_MOUNT]);
	return 0;
}

int64_t options_start_timeout_ns(const struct job_options *options)
{
	return options->start_timeout_ns ? options->start_timeout_ns : 20 * NS_PER_S;
}

int64_t options_timeout_ns(const struct job_options *options)
{
	return options->timeout_ns ? options->timeout_ns : JOB_TIMEOUT_NS;
}

bool options_trust_network(const struct job_options *options)
{
	return options->fabric || options->text[OPTION_TRUST_NETWORK];
}

uint32_t options_fan_out(const struct job_options *options)
{
	return options->fan_out ? options->fan_out : JOB_FAN_OUT;
}

static char *with_batch_id(const char *pattern, const char *batch_id)
{
	return replace_all(pattern, "{job}", batch_id ? batch_id : "{job}");
}

/* Frees `command`. The result may well be run in another batch job. */
static char *with_option(char *command, enum job_option option, const char *text, const char *batch_id)
{
	char *value = with_batch_id(text, batch_id), *quoted = shell_quote(value);
	char *longer = xasprintf("%s --%s%s%s", command, rows[option].name, *value ? " " : "", *value ? quoted : "");

	free(quoted);
	free(value);
	free(command);
	return longer;
}

char *options_resume_command(const struct job_options *options, const char *batch_id)
{
	char *command = xstrdup("stagectl up --resume");

	for (enum job_option option = 0; option < NR_JOB_OPTIONS; option++) {
		if (options->text[option] && rows[option].needed_again)
			command = with_option(command, option, options->text[option], batch_id);
		for (uint32_t disk = 0; option == OPTION_STORE && disk < options->nr_stores; disk++)
			command = with_option(command, option, options->stores[disk], batch_id);
		for (size_t i = 0; option == OPTION_EXCLUDE && i < options->nr_excludes; i++)
			command = with_option(command, option, options->excludes[i], batch_id);
	}
	return command;
}

/* Flux begins an ID with a hooked f, or with a plain one where the locale lacks that, and reads both. */
static const char *plain_id(const char *id)
{
	static const char hooked_f[] = "\xc6\x92";
	static _Thread_local char plain[32];

	if (strncmp(id, hooked_f, strlen(hooked_f)) != 0)
		return id;
	snprintf(plain, sizeof(plain), "f%s", id + strlen(hooked_f));
	return plain;
}

const char *environment_get(char *const *environment, const char *name)
{
	const size_t len = strlen(name);

	for (; environment && *environment; environment++)
		if (strncmp(*environment, name, len) == 0 && (*environment)[len] == '=')
			return *environment + len + 1;
	return NULL;
}

static const char *batch_job_variable_in(char *const *environment)
{
	/* Flux may run inside any of the others, and hides only Slurm's variables from its jobs. */
	static const char *const variables[] = { "SLURM_JOB_ID", "FLUX_ENCLOSING_ID", "PBS_JOBID", "LSB_JOBID",
						 "PJM_JOBID" };

	for (size_t i = 0; i < ARRAY_SIZE(variables); i++) {
		const char *id = environment_get(environment, variables[i]);

		if (id && *id)
			return variables[i];
	}
	return NULL;
}

const char *batch_job_variable(void)
{
	return batch_job_variable_in(environ);
}

const char *batch_job_id_in(char *const *environment)
{
	const char *variable = batch_job_variable_in(environment);
	const char *id = variable ? environment_get(environment, variable) : NULL;

	return id ? plain_id(id) : NULL;
}

const char *batch_job_id(void)
{
	return batch_job_id_in(environ);
}

char *pattern_expand(const char *pattern, uint32_t node, const char *batch_id)
{
	char number[16], *with_node, *result;

	snprintf(number, sizeof(number), "%u", node);
	with_node = replace_all(pattern, "{node}", number);
	result = with_batch_id(with_node, batch_id);
	free(with_node);
	return result;
}
