#include "tools/stagectl/exec/enter.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/cluster/options.h"
#include "fs/control/mounts.h"
#include "fs/control/namespace.h"
#include "staging/common/path.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/exec/streams.h"

#define SHIM "stagefs-shim"

char *real_program(const char *typed)
{
	const char *path = getenv("PATH");

	if (strchr(typed, '/'))
		return xstrdup(typed);
	while (path && *path) {
		const int len = (int)strcspn(path, ":");
		char *candidate = xasprintf("%.*s%s%s", len, path, len ? "/" : "", typed);

		if (!strstr(candidate, "/" SHIM "/") && access(candidate, X_OK) == 0)
			return candidate;
		free(candidate);
		path += len + (path[len] != '\0');
	}
	return NULL;
}

void stand_in_for(const char *program, const char *folder)
{
	static const char *const places[] = { SHIM, "../share/stagefs/" SHIM };
	char *self = realpath("/proc/self/exe", NULL), *real = real_program(program);
	const char *old = getenv("PATH");

	for (size_t i = 0; self && real && old && i < ARRAY_SIZE(places); i++) {
		char *directory = xasprintf("%.*s/%s%s", (int)(path_name(self) - 1 - self), self, places[i], folder);
		char *path = xasprintf("%s:%s", directory, old);

		if (!strchr(directory, ':') && access(directory, X_OK) == 0) {
			setenv(STAGECTL_VARIABLE, self, 1);
			setenv("PATH", path, 1);
			old = NULL;
		}
		free(path);
		free(directory);
	}
	free(real);
	free(self);
}

int cannot_run(const char *program)
{
	const int err = errno;

	failure("cannot run %s: %s", program, strerror(err));
	return err == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}

bool enter_is_needed(struct tag *tag, const char **directory)
{
	const char *value = either_form(NAMESPACE_VARIABLE);

	/* A batch job that the command has submitted inherits its environment. */
	if (!value || !tag_parse(value, tag) || value[TAG_LEN] != ':' ||
	    (batch_job_id() && !tag_of_batch(tag, batch_job_id()))) {
		unsetenv(NAMESPACE_VARIABLE);
		unsetenv(OPEN_MPI_PREFIX NAMESPACE_VARIABLE);
		return false;
	}
	*directory = value + TAG_LEN + 1;
	return true;
}

static char *where_we_are(void)
{
	return xasprintf("%s:%lld", boot_id(), (long long)namespace_inode("mnt"));
}

static bool enter_is_done(void)
{
	char *here = where_we_are();
	const bool done = getenv(ENTERED_VARIABLE) && strcmp(getenv(ENTERED_VARIABLE), here) == 0;

	free(here);
	return done;
}

int enter_pass_on(const struct tag *tag, const char *directory)
{
	char *value = xasprintf("%s:%s", tag->text, directory ? directory : ""), *here = where_we_are();
	char *self = realpath("/proc/self/exe", NULL);

	unsetenv(REWRITTEN_VARIABLE);
	setenv(NAMESPACE_VARIABLE, value, 1);
	setenv(OPEN_MPI_PREFIX NAMESPACE_VARIABLE, value, 1);
	setenv(OPEN_MPI_PREFIX STAGECTL_VARIABLE, self ? self : "stagectl", 1);
	setenv(ENTERED_VARIABLE, here, 1);
	setenv(STAGECTL_VARIABLE, self ? self : "stagectl", 1);
	free(self);
	free(here);
	free(value);
	return preload_library(NAMESPACE_LIBRARY);
}

int enter_namespace(const struct tag *tag)
{
	char *here = getcwd(NULL, 0), *directory = NULL, host[256] = "";
	json_t *reply = NULL;
	struct reason why;
	int status;

	gethostname(host, sizeof(host) - 1);
	if (namespace_find(tag, NULL, false, &reply, &why) || namespace_join(reply, &why))
		status = failure("a process on %s would not see the job's files, so it does not run: %s", host,
				 why.text);
	else if (here && chdir(here) != 0)
		status = failure("cannot enter %s on %s: %s", here, host, strerror(errno));
	else
		status = enter_pass_on(tag, directory = json_get_bytes(reply, "directory"));
	json_decref(reply);
	free(directory);
	free(here);
	return status;
}

static bool shows_job(const struct tag *tag, const char *directory)
{
	struct mount_table table = mounts_read();
	bool shows = *directory && access(directory, F_OK) != 0 && errno == ENOENT;

	for (const struct mount_entry *entry = table.entries; entry < table.entries + table.count; entry++)
		shows |= entry->is_stagefs && tag_equal(&entry->daemon.tag, tag) &&
			 (!*directory || strcmp(entry->path, directory) == 0);
	mounts_free(&table);
	return shows;
}

int enter_if_outside(void)
{
	const char *place;
	struct tag tag;

	if (!enter_is_needed(&tag, &place) || enter_is_done())
		return 0;
	return shows_job(&tag, place) ? enter_pass_on(&tag, place) : enter_namespace(&tag);
}

int enter_main(char **argv)
{
	const char *streams[NR_STREAMS] = { 0 };
	bool has_job = false, append = false;
	struct tag tag = { "" };

	for (argv++; *argv && **argv == '-'; argv++) {
		has_job |=
			strncmp(*argv, ENTER_JOB, strlen(ENTER_JOB)) == 0 && tag_parse(*argv + strlen(ENTER_JOB), &tag);
		append |= strcmp(*argv, STREAMS_APPEND) == 0;
		for (int fd = 0; fd < NR_STREAMS; fd++)
			if (strncmp(*argv, stream_options[fd], strlen(stream_options[fd])) == 0)
				streams[fd] = *argv + strlen(stream_options[fd]);
	}
	if (!argv[0] || !argv[1])
		return usage_error(ARGUMENT_ENTER " is for stagectl's own use");
	unsetenv(REWRITTEN_VARIABLE);
	/* Where Slurm has put us may be gone from the cache. */
	if (has_job && ((*argv[0] == '/' && chdir("/") != 0) || enter_namespace(&tag)))
		return EXIT_CANNOT_ENTER;
	if (*argv[0] == '/' && (chdir(argv[0]) != 0 || setenv("PWD", argv[0], 1) != 0))
		return failure("cannot enter %s on this node: %s", argv[0], strerror(errno));
	if (streams_open(streams, append, &tag))
		return EXIT_FAILED;
	execvp(argv[1], argv + 1);
	/* srun looks in the working directory too. */
	if (errno == ENOENT && !strchr(argv[1], '/'))
		execv(argv[1], argv + 1);
	return cannot_run(argv[1]);
}
