/*
 * Starting srun's tasks in a directory of the mount.
 *
 * slurmstepd enters a task's directory while it is still partly root. FUSE shuts it out, and it runs the task in /tmp
 * instead, where nobody stages the results out. So each task is started through a stagectl that enters it as the user.
 */
#ifndef STAGEFS_STAGECTL_EXEC_SRUN_H
#define STAGEFS_STAGECTL_EXEC_SRUN_H

/* Not for users: `stagectl --srun ARGUMENT...` and `stagectl --enter DIR PROGRAM...`. */
#define ARGUMENT_SRUN "--srun"
#define ARGUMENT_ENTER "--enter"

/* As execvp(), but if the command is srun, with the above. */
int srun_exec(char **argv);
/* Has scripts that this process starts find an srun that does the same. Call it before leaving the user's directory. */
void srun_stand_in(void);

/* Each is the whole of a run with its argument, which is argv[0]. They return an exit status. */
int srun_main(char **argv);
int enter_main(char **argv);

#endif
