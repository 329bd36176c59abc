#include "fs/cluster/batch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/cgroup.h"
#include "fs/base/text.h"
#include "fs/cluster/launcher.h"
#include "fs/cluster/options.h"

/*
 * flux exec takes a host's place in the list, not its name; a job's tasks see the list of that job alone. It would keep
 * its output in stdio's buffer. stdbuf changes that with a library, which is not for the daemon.
 */
#define FLUX_LAUNCHER                                                                                             \
	"sh -c 'rank=$(flux hostlist --find=\"$1\" local) && shift && exec stdbuf -oL flux exec --quiet --dir=/ " \
	"--rank=\"$rank\" ${FLUX_JOB_ID:+--jobid=$FLUX_JOB_ID} env -u LD_PRELOAD \"$@\"' flux {host}"

const char *const store_variables[] = { "SLURM_TMPDIR", "PJM_LOCALTMP", "TMPDIR", NULL };

/* Of one scheduler's rows, the first that is set counts. */
static const struct source {
	const char *id, *hosts;
	bool is_file;
} sources[] = {
	{ "SLURM_JOB_ID", "SLURM_JOB_NODELIST", false }, { "SLURM_JOB_ID", "SLURM_NODELIST", false },
	{ "PBS_JOBID", "PBS_NODEFILE", true },		 { "LSB_JOBID", "LSB_DJOB_HOSTFILE", true },
	{ "LSB_JOBID", "LSB_MCPU_HOSTS", false },	 { "LSB_JOBID", "LSB_HOSTS", false },
	{ "PJM_JOBID", "PJM_O_NODEINF", true },
};

static const char *variable(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

static bool runs_under(const char *id)
{
	return batch_job_variable() && strcmp(batch_job_variable(), id) == 0;
}

bool batch_is_flux(void)
{
	return variable("FLUX_URI") && !runs_under("SLURM_JOB_ID");
}

static int ask_flux(struct host_list *hosts, struct reason *why)
{
	struct reason cause;
	char *list = command_output((const char *[]){ "flux", "hostlist", "local", NULL }, NULL, &cause);
	const int err = list ? hosts_parse(list, hosts, &cause) : -EIO;

	free(list);
	if (err)
		reason_set(why, err,
			   "cannot learn the job's nodes from 'flux hostlist': %.800s; name them with --hosts",
			   cause.text);
	return err;
}

static bool is_named_as_launch_node(const char *host)
{
	static const char *const words[] = { "batch", "launch", "login" };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		if (memmem(host, strcspn(host, "."), words[i], strlen(words[i])))
			return true;
	return false;
}

/* The variable reads "HOST SLOTS HOST SLOTS ...". */
static bool first_host_runs_ranks(void)
{
	const char *slots = variable("LSB_MCPU_HOSTS");

	return slots && strtol(slots + strcspn(slots, " "), NULL, 10) > 1;
}

/* LSF may list first a host that runs only the script, which many jobs share. With IBM's CSM it always does. */
static void drop_launch_node(struct host_list *hosts, char **launch_node)
{
	char **names = hosts->names;

	if (hosts->count < 2 || first_host_runs_ranks() ||
	    !(variable("CSM_ALLOCATION_ID") ||
	      (is_named_as_launch_node(names[0]) && !is_named_as_launch_node(names[1]))))
		return;
	if (launch_node)
		*launch_node = names[0];
	else
		free(names[0]);
	memmove(names, names + 1, --hosts->count * sizeof(*names));
}

static int read_source(const struct source *source, struct host_list *hosts, char **launch_node, struct reason *why)
{
	const char *value = variable(source->hosts);
	struct reason cause;
	int err = source->is_file ? hosts_read_file(value, hosts, &cause) : hosts_parse(value, hosts, &cause);

	if (err)
		reason_set(why, err, "cannot learn the batch job's nodes from $%s: %.800s; name them with --hosts",
			   source->hosts, cause.text);
	else if (runs_under("LSB_JOBID"))
		drop_launch_node(hosts, launch_node);
	return err;
}

int batch_hosts(struct host_list *hosts, char **launch_node, struct reason *why)
{
	const char *missing = NULL;

	if (batch_is_flux())
		return ask_flux(hosts, why);
	/* The usual variables describe only its first part, and the others would silently lack the mount. */
	if (runs_under("SLURM_JOB_ID") && variable("SLURM_HET_SIZE"))
		return reason_set(why, -ENOTSUP,
				  "this is a heterogeneous Slurm job: name its nodes with --hosts, and if they are in "
				  "several parts, give a --launcher such as 'ssh {host}'");
	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		if (!runs_under(sources[i].id))
			continue;
		if (variable(sources[i].hosts))
			return read_source(&sources[i], hosts, launch_node, why);
		if (!missing)
			missing = sources[i].hosts;
	}
	return reason_set(
		why, -ENOENT,
		"this is batch job %.100s, but $%s is not set: name its nodes with --hosts, or give --nodes 1 "
		"for this host alone",
		batch_job_id(), missing ? missing : "FLUX_URI");
}

static bool is_on_path(const char *name)
{
	bool found = false;

	for (const char *at = variable("PATH"); at && !found; at = strchr(at, ':') ? strchr(at, ':') + 1 : NULL) {
		char *path = xasprintf("%.*s/%s", (int)strcspn(at, ":"), at, name);

		found = access(path, X_OK) == 0;
		free(path);
	}
	return found;
}

/* A container may have the job's variables without Slurm's programs. */
bool batch_launches(void)
{
	return runs_under("SLURM_JOB_ID") && is_on_path("srun");
}

/* With the job's ID, srun makes no job of its own when the words are used again after this one has ended. */
static char *srun_words(uint32_t count, const char *hosts)
{
	char *id = shell_quote(batch_job_id());
	char *words = xasprintf(STEP_LAUNCHER " --jobid=%s --nodes=%u --ntasks=%u%s%s", id, count, count,
				hosts ? " --nodelist=" : "", hosts ? hosts : "");

	free(id);
	return words;
}

char *batch_host_launcher(void)
{
	if (batch_launches())
		return srun_words(1, "{host}");
	if (batch_is_flux())
		return xstrdup(FLUX_LAUNCHER);
	return xstrdup(runs_under("PJM_JOBID") ? "pjrsh {host}" : DEFAULT_LAUNCHER);
}

char *batch_whole_launcher(const struct host_list *hosts, bool named)
{
	char *list, *words;

	if (!batch_launches() || hosts->count < 2)
		return NULL;
	list = named ? hosts_join(hosts) : NULL;
	words = srun_words(hosts->count, list);
	free(list);
	return words;
}

char *batch_directory(void)
{
	for (size_t i = 0; batch_job_id() && store_variables[i]; i++) {
		const char *path = variable(store_variables[i]);
		int len = path ? (int)strlen(path) : 0;

		while (len > 1 && path[len - 1] == '/')
			len--;
		if (path && *path == '/' && access(path, W_OK | X_OK) == 0)
			return xasprintf("%.*s", len, path);
	}
	return NULL;
}

/* On the node that has fewest CPUs. Their list is like "72(x2),36". */
static uint64_t slurm_memory_mib(void)
{
	uint64_t cpus = UINT64_MAX;

	if (variable("SLURM_MEM_PER_NODE"))
		return strtoull(variable("SLURM_MEM_PER_NODE"), NULL, 10);
	if (!variable("SLURM_MEM_PER_CPU"))
		return 0;
	for (const char *at = variable("SLURM_JOB_CPUS_PER_NODE"); at;
	     at = strchr(at, ',') ? strchr(at, ',') + 1 : NULL)
		cpus = MIN(cpus, strtoull(at, NULL, 10));
	return strtoull(variable("SLURM_MEM_PER_CPU"), NULL, 10) * (cpus == UINT64_MAX ? 1 : cpus);
}

/* Under a cgroup's limit the kernel shrinks the cache in time. Version 1's count, as Slurm reads it, leaves it out. */
uint64_t batch_fatal_memory_bytes(void)
{
	struct cgroup_limits limits;
	struct reason why;
	char *settings;
	bool kills;

	if (!batch_launches() || !slurm_memory_mib())
		return 0;
	limits = cgroup_limits();
	if (!limits.is_unified || limits.memory_bytes <= slurm_memory_mib() * MIB)
		return 0;
	settings = command_output((const char *[]){ "scontrol", "show", "config", NULL }, NULL, &why);
	kills = settings && strstr(settings, "jobacct_gather/cgroup") && strcasestr(settings, "OverMemoryKill") &&
		!strcasestr(settings, "NoOverMemoryKill") && !strcasestr(settings, "no_file_cache");
	free(settings);
	return kills ? slurm_memory_mib() * MIB : 0;
}
