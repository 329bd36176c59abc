/* What nsop_run.c and nsop_attrs.c share. */
#ifndef STAGEFS_STAGING_WORKER_NSOP_RUN_H
#define STAGEFS_STAGING_WORKER_NSOP_RUN_H

#include "staging/worker/nsop.h"
#include "staging/worker/worker.h"

/* The source or the target of an operation. */
struct op_path {
	int dir_fd; /* or -errno */
	char *dir;
	const char *name;
	bool changed; /* the directory has, since it was opened */
};

/* A mode of 0 if it is missing, or its directory is. */
int op_path_stamp(const struct op_path *where, struct stamp *stamp);

int nsop_stat(struct task *task, struct nsop *op, const struct op_path *to);
int nsop_setattr(struct task *task, struct nsop *op, const struct op_path *to);
/* Gives the temporary file `from`, which is closed to others, the permissions of the file that it follows. */
int nsop_pass_permissions(struct task *task, const struct nsop *op, const struct op_path *from);
/* With the ACLs that the op brings. */
int nsop_make_dir(struct task *task, const struct nsop *op, struct named name);

/* nsop_data.c */
int nsop_read(struct task *task, struct nsop *op, const struct op_path *to);
int nsop_write(struct task *task, struct nsop *op, const struct op_path *to);
/* NSOP_WRITABLE and NSOP_FIXED, of a file that exists. */
uint32_t nsop_probe(const struct op_path *to, const struct stamp *found);

#endif
