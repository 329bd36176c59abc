/* Reads /proc once into a table that is sorted by PID, and decides from that. */
#include "fs/control/ranks.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fs/base/proc.h"
#include "fs/cluster/launcher.h"
#include "fs/cluster/options.h"

/* "NAME=ID", of the variable that names the run's batch job. */
#define BATCH_VARIABLE "SLURM_STAGEFS_RUN_JOB"

/* `srun --export=NONE` hands on only names that start with SLURM_, and Open MPI over ssh only those with OMPI_. */
static const char *const variables[] = { "STAGEFS_RUN", "SLURM_STAGEFS_RUN", "OMPI_STAGEFS_RUN" };

/* What would take the ranks along if it were signalled; and our own programs, which may be saving a checkpoint. */
static const char *const launchers[] = {
	"srun",		"mpiexec*", "mpirun*",	 "hydra_*",	"pmi_proxy",	  "orterun",	 "orted",
	"prte*",	"ssh",	    "rsh",	 "pjrsh",	"plexec",	  "aprun",	 "jsrun",
	"blaunch",	"pbsdsh",   "pbs_tmrsh", "bwrap",	"apptainer",	  "singularity", "starter",
	"starter-suid", "appinit",  "sinit",	 "squashfuse*", "fuse-overlayfs", "stagectl",	 "stagefsd",
};

struct process {
	pid_t pid, parent_pid;
	struct process *parent; /* NULL unless it is this user's */
	bool marked, launcher;
	bool handles; /* catches or blocks the signal */
	bool belongs;
	bool carries; /* something below it is a launcher, or handles the signal */
};

struct process_table {
	struct process *all;
	size_t count;
};

void ranks_mark(const char *mark)
{
	/* The parts of a heterogeneous job have IDs of their own. */
	const char *name = getenv("SLURM_HET_SIZE") ? NULL : batch_job_variable();
	char *batch = name ? xasprintf("%s=%s", name, getenv(name)) : xstrdup("");

	setenv(BATCH_VARIABLE, batch, 1);
	free(batch);
	for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
		setenv(variables[i], mark, 1);
}

static FILE *open_proc(pid_t pid, const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/%s", (int)pid, name);
	return fopen(path, "re");
}

char **ranks_read_entries(int dir_fd, const char *name, int separator)
{
	const int fd = openat(dir_fd, name, O_RDONLY | O_CLOEXEC);
	FILE *file = fd < 0 ? NULL : fdopen(fd, "r");
	char **entries = xcalloc(1, sizeof(*entries));
	size_t count = 0, room = 0;

	while (file && getdelim(&entries[count], &room, separator, file) > 0) {
		entries = xrealloc(entries, (++count + 1) * sizeof(*entries));
		entries[count] = NULL;
		room = 0;
	}
	if (file)
		fclose(file);
	free(entries[count]);
	entries[count] = NULL;
	return entries;
}

static bool is_of_another_job(char *const *environment)
{
	const char *ours = environment_get(environment, BATCH_VARIABLE), *id = ours ? strchr(ours, '=') : NULL;
	char *name = id ? xasprintf("%.*s", (int)(id - ours), ours) : NULL;
	const char *theirs = name ? environment_get(environment, name) : NULL;

	free(name);
	return theirs && *theirs && strcmp(theirs, id + 1) != 0;
}

static bool has_mark(pid_t pid, const char *mark)
{
	char *path = xasprintf("/proc/%d/environ", (int)pid), **environment = ranks_read_entries(AT_FDCWD, path, '\0');
	bool found = false;

	for (size_t i = 0; i < ARRAY_SIZE(variables); i++) {
		const char *value = environment_get(environment, variables[i]);

		found |= value && strcmp(value, mark) == 0;
	}
	found = found && !is_of_another_job(environment);
	words_free(environment);
	free(path);
	return found;
}

bool ranks_is_launcher(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(launchers); i++)
		if (fnmatch(launchers[i], name, 0) == 0)
			return true;
	return false;
}

/* Returns whether it is this user's, and still runs. */
static bool read_status(struct process *process, int signal)
{
	FILE *file = open_proc(process->pid, "status");
	bool ours = false, ended = false;
	char *line = NULL;
	size_t room = 0;

	while (file && getline(&line, &room, file) > 0) {
		char *value = strchr(line, '\t');

		if (!value)
			continue;
		*value++ = '\0';
		value[strcspn(value, "\n")] = '\0';
		if (strcmp(line, "Name:") == 0)
			process->launcher = ranks_is_launcher(value);
		else if (strcmp(line, "State:") == 0)
			ended = *value == 'Z' || *value == 'X';
		else if (strcmp(line, "PPid:") == 0)
			process->parent_pid = (pid_t)strtol(value, NULL, 10);
		else if (strcmp(line, "Uid:") == 0)
			ours = strtoul(value, NULL, 10) == getuid();
		else if (strcmp(line, "Threads:") == 0) /* the first to end looks dead, and may hold files open */
			ended &= strtol(value, NULL, 10) <= 1;
		else if (signal > 0 && (strcmp(line, "SigCgt:") == 0 || strcmp(line, "SigBlk:") == 0))
			process->handles |= strtoull(value, NULL, 16) >> (signal - 1) & 1;
	}
	if (file)
		fclose(file);
	free(line);
	return ours && !ended;
}

static int by_pid(const void *one, const void *other)
{
	const struct process *a = one, *b = other;

	return (a->pid > b->pid) - (a->pid < b->pid);
}

static struct process_table list_processes(const struct ranks_order *order)
{
	struct process_table processes = { xmalloc(sizeof(struct process)), 0 };
	pid_t *pids = proc_processes();

	for (const pid_t *pid = pids; *pid; pid++) {
		struct process process = { .pid = *pid };

		if (!read_status(&process, order->signal))
			continue;
		process.marked = process.pid == order->command || has_mark(process.pid, order->mark);
		if (!(processes.count & (processes.count + 1)))
			processes.all = xrealloc(processes.all, 2 * (processes.count + 1) * sizeof(process));
		processes.all[processes.count++] = process;
	}
	free(pids);
	qsort(processes.all, processes.count, sizeof(*processes.all), by_pid);
	for (size_t i = 0; i < processes.count; i++)
		processes.all[i].parent = bsearch(&(struct process){ .pid = processes.all[i].parent_pid },
						  processes.all, processes.count, sizeof(*processes.all), by_pid);
	return processes;
}

/* Walks upwards are bounded, since a PID that was reused during the census can make a loop. */
static void relate(const struct process_table *processes, struct process *process)
{
	struct process *above = process->parent;

	process->belongs |= process->marked;
	for (size_t left = processes->count; above && left && !process->belongs; left--, above = above->parent)
		process->belongs = above->marked;
	if (!process->belongs || !(process->launcher || process->handles))
		return;
	for (above = process->parent; above && !above->carries; above = above->parent)
		above->carries = true;
}

/* The command itself, or what it started with no launcher between. */
static bool is_near_command(const struct process_table *processes, const struct process *process, pid_t command)
{
	for (size_t left = processes->count; process && left && !process->launcher; left--, process = process->parent)
		if (process->pid == command)
			return true;
	return false;
}

/*
 * A script around a rank would die of the signal, and its launcher would then kill the rank in the middle of its
 * checkpoint. A script around the launcher does get it, so that it starts nothing more.
 */
static bool is_rank(const struct process_table *processes, const struct process *process, pid_t command)
{
	if (process->launcher)
		return false;
	return process->handles || !process->carries || is_near_command(processes, process, command);
}

struct ranks_count ranks_signal(const struct ranks_order *order)
{
	struct process_table processes = list_processes(order);
	struct ranks_count count = { 0 };

	for (size_t i = 0; i < processes.count; i++)
		relate(&processes, &processes.all[i]);
	for (size_t i = 0; i < processes.count; i++) {
		const struct process *process = &processes.all[i];

		count.running += process->belongs;
		if (process->belongs && order->signal &&
		    (order->everyone || is_rank(&processes, process, order->command)))
			count.signalled += kill(process->pid, order->signal) == 0;
	}
	free(processes.all);
	return count;
}

char *ranks_space(void)
{
	FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
	struct stat space = { 0 };
	char boot[64];

	/* Where /proc does not say, a signal twice is better than none. */
	if (!file || !fgets(boot, sizeof(boot), file))
		snprintf(boot, sizeof(boot), "%lld", (long long)realtime_ns());
	if (file)
		fclose(file);
	stat("/proc/self/ns/pid", &space);
	return xasprintf("%llu:%s", (unsigned long long)space.st_ino, boot);
}
