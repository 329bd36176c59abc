#include "staging/writeback/scope.h"

#include <stdlib.h>

#include "staging/common/path.h"

static int rank(char byte)
{
	return byte == '/' ? 1 : byte ? (unsigned char)byte + 1 : 0;
}

/* All that lies below a directory comes right after it. */
static int by_tree(const void *a, const void *b)
{
	const char *left = *(const char *const *)a, *right = *(const char *const *)b;

	for (; *left && *left == *right; left++)
		right++;
	return rank(*left) - rank(*right);
}

void scope_add(struct scope *scope, char *const *paths, size_t count)
{
	const size_t total = scope->count + count;
	char **all = scope->paths = xrealloc(scope->paths, (total + 1) * sizeof(char *));

	for (size_t i = 0; i < count; i++)
		all[scope->count + i] = xstrdup(paths[i]);
	qsort(all, total, sizeof(char *), by_tree);
	scope->count = 0;
	for (size_t i = 0; i < total; i++)
		if (scope->count && path_within(all[i], all[scope->count - 1]))
			free(all[i]);
		else
			all[scope->count++] = all[i];
}

bool scope_concerns(const struct scope *scope, const char *path)
{
	size_t low = 0, high = scope->count;

	while (low < high) {
		const size_t middle = low + (high - low) / 2;

		if (by_tree(&scope->paths[middle], &path) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return !scope->count || (low && path_within(path, scope->paths[low - 1])) ||
	       (low < scope->count && path_within(scope->paths[low], path));
}

void scope_clear(struct scope *scope)
{
	while (scope->count)
		free(scope->paths[--scope->count]);
	free(scope->paths);
	scope->paths = NULL;
}
