/* Saves what the catalog knows of, some thousands of files at a time, and tells what cannot be saved. */
#ifndef STAGEFS_STAGING_RESCUE_SAVE_H
#define STAGEFS_STAGING_RESCUE_SAVE_H

#include "staging/rescue/content.h"
#include "staging/rescue/hands.h"

struct saving {
	const struct rescue_request *request;
	struct rescue_result *result;
	const struct hands *hands;
	size_t nr_hosts;
	struct catalog catalog;
	struct places places;
	struct target target;
};

void save_all(struct saving *saving);

/* problem.c: these count, and pass on to the request's problem(). `saved_as` may be NULL. */
void tell_incomplete(const struct saving *saving, const struct place *place, const struct fate *fate,
		     const char *saved_as);
void tell_lost_directory(const struct saving *saving, const struct place *place);
/* What had `name` in `dir` is now under another name. */
void tell_kept(const struct saving *saving, const struct place *dir, const char *name, const struct replacement *how);
void tell_failure(const struct saving *saving, const struct place *place, const char *doing, int err);

#endif
