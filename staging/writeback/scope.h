/* The paths that a flush names, from the mount's root. Zeroed, a scope has none, and stands for everything. */
#ifndef STAGEFS_STAGING_WRITEBACK_SCOPE_H
#define STAGEFS_STAGING_WRITEBACK_SCOPE_H

#include "fs/base/util.h"

struct scope {
	char **paths; /* sorted, and none lies below another */
	size_t count;
};

/* Copies the paths. */
void scope_add(struct scope *scope, char *const *paths, size_t count);
/* Whether the path is, leads to, or lies below one of them. */
bool scope_concerns(const struct scope *scope, const char *path);
void scope_clear(struct scope *scope);

#endif
