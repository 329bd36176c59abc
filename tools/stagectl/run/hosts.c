/* The hosts in use and the spares, and how the command and its launchers learn which are which. */
#include <stdlib.h>
#include <string.h>

#include "fs/cluster/batch.h"
#include "fs/cluster/options.h"
#include "fs/control/jobs.h"
#include "fs/control/record.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/run/run.h"

/* A longer variable would keep any program from starting. */
#define MOST_LIST_BYTES (127 * KIB)

static struct {
	struct word_list used; /* by node */
	struct word_list spares;
	size_t nr_spares_taken;
	size_t own_node; /* the one that has this host to itself, or SIZE_MAX */
	bool are_named;	 /* unlike with --nodes */
} hosts;

static char *join(const struct word_list *list)
{
	return hosts_join(&(struct host_list){ list->words, (uint32_t)list->count });
}

void hosts_add_option(struct word_list *words)
{
	char *list = hosts.spares.count ? join(&hosts.used) : NULL;

	if (list)
		word_add_option(words, option_name(OPTION_HOSTS), list);
	free(list);
}

int hosts_hold_back(const char *typed, size_t nr_spares)
{
	struct host_list all = { 0 };
	struct reason why;
	int status = 0;

	if (!typed && !batch_job_id() && !batch_is_flux())
		return usage_error("--spares holds hosts back, so it needs --hosts or a batch job");
	if (!typed	    ? batch_hosts(&all, NULL, &why)
	    : *typed == '@' ? hosts_read_file(typed + 1, &all, &why)
			    : hosts_parse(typed, &all, &why))
		return usage_error("%s%s", typed ? "bad --hosts: " : "", why.text);
	if (all.count < nr_spares + 2)
		status = usage_error("--spares %zu needs at least %zu hosts, since two must be in use, and there %s %u",
				     nr_spares, nr_spares + 2, all.count == 1 ? "is" : "are", all.count);
	for (size_t i = 0; !status && i < all.count; i++)
		word_add(i + nr_spares < all.count ? &hosts.used : &hosts.spares, all.names[i]);
	hosts_free(&all);
	return status;
}

static void renew_record(const struct tag *tag, json_t *record)
{
	struct job_handle *handle = job_with_tag(tag);

	if (handle) {
		json_decref(handle->record);
		handle->record = json_incref(record);
	}
}

/* A resumed job may have its nodes in another order than was typed, and a lost node may have come back in time. */
void hosts_learn(const char *mount)
{
	struct job_handle *handle;
	struct reason why;
	const json_t *node;
	size_t n;

	hosts.own_node = SIZE_MAX;
	jobs_refresh();
	records_each(renew_record);
	if (job_find(mount, &handle, &why) != 0 || !handle->record)
		return;
	word_list_clear(&hosts.used);
	json_array_foreach(json_object_get(handle->record, "nodes"), n, node)
		word_add(&hosts.used, json_get_word(node, "host"));
	hosts.are_named = hosts.used.count > 1 && strcmp(hosts.used.words[0], hosts.used.words[1]) != 0;
	if (handle->nr_nodes_here == 1)
		hosts.own_node = handle->nodes_here[0];
}

size_t hosts_count(void)
{
	return hosts.used.count;
}

const char *hosts_of_node(size_t node)
{
	return node < hosts.used.count ? hosts.used.words[node] : "unknown";
}

bool hosts_replace(size_t node)
{
	if (node == hosts.own_node || node >= hosts.used.count || hosts.nr_spares_taken == hosts.spares.count)
		return false;
	free(hosts.used.words[node]);
	hosts.used.words[node] = xstrdup(hosts.spares.words[hosts.nr_spares_taken++]);
	return true;
}

/* Cuts one of Slurm's lists with a count for each host, such as "2(x3),1", to the hosts in use. Returns their sum. */
static uint64_t cut_counts(const char *variable)
{
	const char *at = getenv(variable);
	struct word_list kept = { 0 };
	size_t left = hosts.used.count;
	uint64_t sum = 0;

	while (left && at && *at >= '0' && *at <= '9') {
		char *end, *word;
		const unsigned long long count = strtoull(at, &end, 10);
		size_t times = strncmp(end, "(x", 2) == 0 ? strtoul(end + 2, &end, 10) : 1;

		times = MIN(times, left);
		word = times > 1 ? xasprintf("%llu(x%zu)", count, times) : xasprintf("%llu", count);
		word_add(&kept, word);
		free(word);
		sum += count * times;
		left -= times;
		at = end + strspn(end, "),");
	}
	if (!left) {
		char *list = join(&kept);

		setenv(variable, list, 1);
		free(list);
	}
	word_list_clear(&kept);
	return left ? 0 : sum;
}

static void set_number(const char *variable, uint64_t number)
{
	char text[24];

	snprintf(text, sizeof(text), "%llu", (unsigned long long)number);
	setenv(variable, text, 1);
}

static void export_unused(void)
{
	json_t *used = json_object();
	struct word_list unused = { 0 };
	struct host_list all = { 0 };
	struct reason why;
	char *list;

	for (size_t n = 0; n < hosts.used.count; n++)
		json_object_set_new(used, hosts.used.words[n], json_true());
	batch_hosts(&all, NULL, &why);
	for (size_t i = 0; i < all.count; i++)
		if (!json_object_get(used, all.names[i]))
			word_add(&unused, all.names[i]);
	list = join(&unused);
	/* Hosts that were typed by other names than Slurm's would all count as unused. */
	if (unused.count && unused.count + hosts.used.count == all.count)
		setenv(UNUSED_VARIABLE, list, 1);
	free(list);
	word_list_clear(&unused);
	hosts_free(&all);
	json_decref(used);
}

/* As in a batch job that has only the hosts in use. srun takes its defaults from these, and mpiexec its hosts. */
static void export_allocation(const char *list)
{
	uint64_t nr_tasks;

	export_unused();
	if (!getenv(UNUSED_VARIABLE))
		return;
	setenv("SLURM_JOB_NODELIST", list, 1);
	setenv("SLURM_NODELIST", list, 1);
	set_number("SLURM_JOB_NUM_NODES", hosts.used.count);
	set_number("SLURM_NNODES", hosts.used.count);
	cut_counts("SLURM_JOB_CPUS_PER_NODE");
	nr_tasks = cut_counts("SLURM_TASKS_PER_NODE");
	if (nr_tasks && getenv("SLURM_NTASKS")) {
		set_number("SLURM_NTASKS", nr_tasks);
		set_number("SLURM_NPROCS", nr_tasks);
	}
}

void hosts_export(unsigned int restart)
{
	char *list = hosts.are_named ? join(&hosts.used) : xstrdup(hosts_of_node(0));

	set_number(RESTART_VARIABLE, restart);
	if (strlen(list) <= MOST_LIST_BYTES)
		setenv(HOSTS_VARIABLE, list, 1);
	if (hosts.spares.count && getenv("SLURM_JOB_ID"))
		export_allocation(list);
	free(list);
}
