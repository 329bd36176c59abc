/*
 * Starting srun's tasks in a directory of the mount.
 *
 * slurmstepd enters a task's directory while it is still partly root. FUSE shuts it out, and it runs the task in /tmp
 * instead, where nobody stages the results out. So each task is started through a stagectl that enters it as the user.
 * The same stagectl first joins the job's namespace, if there is one.
 */
#ifndef STAGEFS_STAGECTL_EXEC_SRUN_H
#define STAGEFS_STAGECTL_EXEC_SRUN_H

/* Not for users: `stagectl --srun ARGUMENT...`. */
#define ARGUMENT_SRUN "--srun"

/* As execvp(), but if the command is srun, with the above. */
int srun_exec(char **argv);
/* Has scripts that this process starts find an srun that does the same. Call it before leaving the user's directory. */
void srun_stand_in(void);

/* The whole of a run with that argument, which is argv[0]. Returns an exit status. */
int srun_main(char **argv);
/* Likewise for ARGUMENT_ADOPT, whose program may be srun. */
int adopt_main(char **argv);

#endif
