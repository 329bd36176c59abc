#include "fs/cluster/batch.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "fs/cluster/launcher.h"
#include "fs/cluster/options.h"

/*
 * srun takes options from the environment, where the job has left those of its application. These would clash with
 * ours, narrow the step, or take its output from us.
 */
#define SRUN_UNSET                                                                                                 \
	"-u SLURM_CPUS_PER_TASK -u SRUN_CPUS_PER_TASK -u SLURM_TRES_PER_TASK -u SLURM_CPUS_PER_GPU -u SLURM_GPUS " \
	"-u SLURM_GPUS_PER_NODE -u SLURM_GPUS_PER_TASK -u SLURM_GPUS_PER_SOCKET -u SLURM_GPU_BIND "                \
	"-u SLURM_NTASKS_PER_GPU -u SLURM_NTASKS_PER_CORE -u SLURM_NTASKS_PER_SOCKET -u SLURM_MEM_PER_CPU "        \
	"-u SLURM_MEM_PER_GPU -u SLURM_MEM_PER_NODE -u SLURM_DISTRIBUTION -u SLURM_HOSTFILE -u SLURM_EXACT "       \
	"-u SLURM_EXCLUSIVE -u SLURM_HINT -u SLURM_LABELIO -u SLURM_UNBUFFEREDIO -u SLURM_STDINMODE "              \
	"-u SLURM_STDOUTMODE -u SLURM_STDERRMODE -u SLURM_TIMELIMIT"
/* The step reserves nothing, and one daemon's death does not end the others. */
#define SRUN_OPTIONS                                                                                        \
	"--job-name=stagefsd --ntasks-per-node=1 --overlap --mem=0 --cpu-bind=none --mpi=none --gres=none " \
	"--kill-on-bad-exit=0 --wait=0 --no-kill --export=ALL --chdir=/"

/* In the order in which batch_job_id() looks. Of one scheduler's rows, the first that is set counts. */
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
	return batch_job_id() && variable(id) == batch_job_id();
}

static int read_source(const struct source *source, struct host_list *hosts, struct reason *why)
{
	const char *value = variable(source->hosts);
	struct reason cause;
	int err = source->is_file ? hosts_read_file(value, hosts, &cause) : hosts_parse(value, hosts, &cause);

	if (err)
		reason_set(why, err, "cannot learn the batch job's nodes from $%s: %.800s; name them with --hosts",
			   source->hosts, cause.text);
	return err;
}

int batch_hosts(struct host_list *hosts, struct reason *why)
{
	const char *missing = NULL;

	/* The usual variables describe only its first part, and the others would silently lack the mount. */
	if (runs_under("SLURM_JOB_ID") && variable("SLURM_HET_SIZE"))
		return reason_set(why, -ENOTSUP,
				  "this is a heterogeneous Slurm job: name its nodes with --hosts, and if they are in "
				  "several parts, give a --launcher such as 'ssh {host}'");
	for (size_t i = 0; i < ARRAY_SIZE(sources); i++) {
		if (!runs_under(sources[i].id))
			continue;
		if (variable(sources[i].hosts))
			return read_source(&sources[i], hosts, why);
		if (!missing)
			missing = sources[i].hosts;
	}
	return reason_set(
		why, -ENOENT,
		"this is batch job %.100s, but $%s is not set: name its nodes with --hosts, or give --nodes 1 "
		"for this host alone",
		batch_job_id(), missing ? missing : "");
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
	char *words = xasprintf("env " SRUN_UNSET " srun " SRUN_OPTIONS " --jobid=%s --nodes=%u --ntasks=%u%s%s", id,
				count, count, hosts ? " --nodelist=" : "", hosts ? hosts : "");

	free(id);
	return words;
}

char *batch_host_launcher(void)
{
	if (batch_launches())
		return srun_words(1, "{host}");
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
