/*
 * Bringing every process of `run`'s command into the job's namespace (fs/control/namespace.h), on every host. One that
 * stayed outside would use the bare directory, so it is brought in or does not run:
 *
 * - srun and ssh start their programs through `stagectl --enter`, since they may drop the environment;
 * - so do other launchers that we know, if the program is static (static_ranks.h);
 * - after any other launcher, the library of adopt.c starts the program again through `stagectl --adopt`.
 */
#ifndef STAGEFS_STAGECTL_EXEC_ENTER_H
#define STAGEFS_STAGECTL_EXEC_ENTER_H

#include <stdbool.h>

/* Not for users: `--enter [--job=TAG] [STREAM]... DIR PROGRAM...`, `--adopt PATH WORD...` and `--ssh ARGUMENT...`. */
#define ARGUMENT_ENTER "--enter"
#define ARGUMENT_ADOPT "--adopt"
#define ARGUMENT_SSH "--ssh"
#define ENTER_JOB "--job="

#define STAGECTL_VARIABLE "STAGEFS_RUN_STAGECTL"
/* "BOOT:INODE", of the mount namespace in which a process need not look any further. */
#define ENTERED_VARIABLE "STAGEFS_ENTERED"

#define either_form(name) (getenv(name) ? getenv(name) : getenv(OPEN_MPI_PREFIX name))

#define EXIT_CANNOT_ENTER 125
/* As a shell's, so that they can be told from the command's own. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

struct tag;

/* Whether this process belongs to a command that has a namespace. `directory` is "" unless it runs in place. */
bool enter_is_needed(struct tag *tag, const char **directory);
/* Joins it, at the same working directory, and passes that on. Says why not, and returns an exit status. */
int enter_namespace(const struct tag *tag);
/* The same if it is needed, and this process is in the daemon's namespace rather than the job's or a container's. */
int enter_if_outside(void);
/* Only passes it on, for a launcher on a host that is no node. */
int enter_pass_on(const struct tag *tag, const char *directory);

/* exec.c: adds one of our libraries to LD_PRELOAD. Says why not, and returns an exit status. */
int preload_library(const char *name);

/* Where PATH has the program, other than as our stand-in; `typed` itself if it has a slash. The caller frees it. */
char *real_program(const char *typed);
/* Puts a folder of stand-ins first on the PATH, if the real program is there. */
void stand_in_for(const char *program, const char *folder);
/* Says why from errno, and returns the exit status. */
int cannot_run(const char *program);

/* ssh.c: as execv(), but a command for one of the job's nodes goes through --enter. */
int ssh_exec(const char *ssh, char **argv);

/* Each is the whole of a run with its argument, which is argv[0]. They return an exit status. */
int enter_main(char **argv);
int ssh_main(char **argv);

#endif
