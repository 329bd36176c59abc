/* --include and --exclude: rsync's patterns, of which the first that matches decides. */
#ifndef STAGEFS_STAGING_COMMON_FILTER_H
#define STAGEFS_STAGING_COMMON_FILTER_H

#include "fs/base/util.h"

#define PATTERN_MOST_BYTES 1024
#define FILTER_MOST_RULES 1000

/* Zeroed, it admits everything. */
struct filter {
	struct rule *rules;
	size_t count;
};

/* The length of a leading "+ " or "- ", which overrules `include` as it does in rsync. */
size_t filter_sign_len(const char *pattern);
/* Returns -EINVAL for an empty pattern or an unclosed bracket, and -E2BIG past the limits. */
int filter_add(struct filter *filter, bool include, const char *pattern);
void filter_clear(struct filter *filter);
/* `path` is relative to the top of the transfer. The directories above it are not judged. */
bool filter_admits(const struct filter *filter, const char *path, bool is_dir);
/* Together with the directories that lead to it, at no greater cost. */
bool filter_reaches(const struct filter *filter, const char *path, bool is_dir);

#endif
