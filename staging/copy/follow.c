/* --dereference on the mount: follows a link as the kernel would, even where it leads out of the mount. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "staging/copy/inside.h"
#include "staging/copy/side.h"

#define MOST_LINKS 40

/* A path that is being followed. */
struct trail {
	struct share *share;
	struct folder at; /* where it has got to */
	char *rest;
};

static void trail_set(struct trail *trail, char *at, char *rest)
{
	free(trail->at.path);
	free(trail->rest);
	trail->at.path = at;
	trail->rest = rest;
}

/* What follows the mount point in an absolute path, or NULL. */
static const char *below_mount(const struct share *share, const char *path)
{
	const char *below = path_below(path, share->options.mount);

	return below ? below : path_below(path, job.mount_path);
}

bool inside_leads_in(const struct share *share, const struct item *link)
{
	char text[PATH_MAX], *path = NULL;
	const bool leads_in = vfs_readlink(link->stamp[SOURCE].ino, text) > 0 && text[0] == '/' &&
			      !path_absolute(text, &path) && below_mount(share, path);

	free(path);
	return leads_in;
}

/* Goes on with an absolute path, as an application on this node would. Frees the path. */
static int trail_jump(struct trail *trail, char *path)
{
	const char *inside = below_mount(trail->share, path);
	const struct folder outside = { .path = "/" };
	struct request request = { .op = DO_RESOLVE, .data_in = strlen(path) + 1 };
	struct batch *batch;
	struct lane *lane;
	int err;

	if (inside) {
		trail_set(trail, xstrdup("/"), xstrdup(inside));
		free(path);
		return 0;
	}
	err = request.data_in > PATH_MAX ? -ENAMETOOLONG : lane_get(trail->share, false, &lane);
	if (!err) {
		batch = batch_new(&outside, &outside);
		memcpy(lane_memory(lane)->buffer, path, request.data_in);
		err = side_run(trail->share, batch, &request, lane);
		trail_set(trail, xasprintf("%.*s", PATH_MAX, lane_memory(lane)->buffer), xstrdup(""));
		trail->at.inside = false;
		batch_free(batch);
		lane_put(lane);
	}
	free(path);
	return err;
}

/* Takes one name. Returns 1 if it was a link. */
static int trail_step(struct trail *trail, const char *name, const char *rest)
{
	struct folder dir = { .path = trail->at.path };
	char text[PATH_MAX];
	struct found found;
	int err;

	if (!strcmp(name, "..") && !strcmp(dir.path, "/")) {
		char *above = path_parent(trail->share->options.mount);

		err = trail_jump(trail, xasprintf("%s%s", above, rest));
		free(above);
		return err ? err : 1;
	}
	if (!strcmp(name, "..")) {
		trail_set(trail, path_parent(dir.path), xstrdup(rest));
		return 0;
	}
	err = inside_find_dir(&dir);
	if (!err)
		err = inside_look_up(dir.ino, name, &found);
	if (!err && !S_ISLNK(found.attr.mode))
		trail_set(trail, path_join(dir.path, name), xstrdup(rest));
	if (err || !S_ISLNK(found.attr.mode))
		return err;
	err = MIN(vfs_readlink(found.attr.ino, text), 0);
	if (!err && text[0] == '/')
		err = trail_jump(trail, xasprintf("%s%s", text, rest));
	else if (!err)
		trail_set(trail, xstrdup(dir.path), xasprintf("%s%s", text, rest));
	return err ? err : 1;
}

int inside_follow(struct share *share, const struct batch *batch, const struct item *item, struct folder *found)
{
	struct trail trail = { share, { xstrdup(batch->dir[SOURCE].path), 0, true }, xstrdup(item->name[SOURCE]) };
	char name[NAME_BYTES + 1];
	int err = 0;

	for (int links = 0; err >= 0; links += err) {
		const char *rest = trail.rest;

		if (!path_step(&rest, name))
			break;
		err = links > MOST_LINKS ? -ELOOP : trail_step(&trail, name, rest);
	}
	if (err >= 0 && !path_valid(trail.at.path))
		err = -E_TOO_DEEP;
	free(trail.rest);
	*found = trail.at;
	return MIN(err, 0);
}
