/* Only the table of mounts is read, so a file system that hangs holds nothing up. */
#include "staging/copy/real_place.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/mountinfo.h"
#include "staging/common/path.h"

struct place_search {
	const char *path;
	char *place;
	size_t mount_len;
};

static int len_without_slash(const char *path)
{
	const size_t len = strlen(path);

	return (int)(len - (len && path[len - 1] == '/'));
}

/* Two mounts of one network file system may have different device numbers, and name their top in the source. */
static int try_mount(const struct mountinfo *mount, void *arg)
{
	struct place_search *search = arg;
	char *top;

	if (!path_within(search->path, mount->path) || strlen(mount->path) < search->mount_len)
		return 0;
	search->mount_len = strlen(mount->path);
	top = strstr(mount->source, ":/") ? xstrdup(mount->source) : xasprintf("%ju:", (uintmax_t)mount->dev);
	free(search->place);
	search->place = xasprintf("/%.*s%.*s%s", len_without_slash(top), top, len_without_slash(mount->root),
				  mount->root, search->path + len_without_slash(mount->path));
	free(top);
	return 0;
}

char *real_place_of(const char *path)
{
	struct place_search search = { .path = path };

	mountinfo_each(try_mount, &search);
	return search.place ? search.place : xstrdup(path);
}
