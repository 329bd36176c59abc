/* Saves what the catalog knows of, some thousands of files at a time, and tells what cannot be saved. */
#ifndef STAGEFS_STAGING_RESCUE_SAVE_H
#define STAGEFS_STAGING_RESCUE_SAVE_H

#include "staging/rescue/content.h"
#include "staging/rescue/executor.h"

struct saving {
	const struct rescue_request *request;
	struct rescue_result *result;
	const struct executor *executor;
	size_t nr_hosts;
	struct catalog catalog;
	struct dentry_tree tree;
	struct target target;
};

void save_all(struct saving *saving);

/* problem.c: these count, and pass on to the request's problem(). `saved_as` may be NULL. */
void tell_incomplete(const struct saving *saving, const struct dentry *dentry, const struct file_outcome *outcome,
		     const char *saved_as);
void tell_lost_directory(const struct saving *saving, const struct dentry *dentry);
/* What had `name` in `dir` is now under another name. */
void tell_kept(const struct saving *saving, const struct dentry *dir, const char *name, const struct replacement *how);
void tell_failure(const struct saving *saving, const struct dentry *dentry, const char *doing, int err);

#endif
