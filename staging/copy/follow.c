/* --dereference on the mount: follows a link as the kernel would, even where it leads out of the mount. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "fs/base/paths.h"
#include "staging/copy/dispatch.h"
#include "staging/copy/mount_ops.h"

#define MOST_LINKS 40

/* A path that is being followed. */
struct trail {
	struct mover *mover;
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
static const char *below_mount(const struct mover *mover, const char *path)
{
	const char *below = path_below(path, mover->options.mount);

	return below ? below : path_below(path, job.mount_path);
}

bool mount_leads_in(const struct mover *mover, const struct item *link)
{
	char text[PATH_MAX], *path = NULL;
	const bool leads_in = vfs_readlink(link->stamp[SOURCE].ino, text) > 0 && text[0] == '/' &&
			      !path_absolute(text, &path) && below_mount(mover, path);

	free(path);
	return leads_in;
}

/* Goes on with an absolute path, as an application on this node would. Frees the path. */
static int trail_jump(struct trail *trail, char *path)
{
	const char *in_mount = below_mount(trail->mover, path);
	const struct folder external = { .path = "/" };
	struct request request = { .op = DO_RESOLVE, .data_in = strlen(path) + 1 };
	struct batch *batch;
	struct worker_channel *channel;
	int err;

	if (in_mount) {
		trail_set(trail, xstrdup("/"), xstrdup(in_mount));
		free(path);
		return 0;
	}
	err = request.data_in > PATH_MAX ? -ENAMETOOLONG : channel_get(trail->mover, false, &channel);
	if (!err) {
		batch = batch_new(&external, &external);
		memcpy(channel_memory(channel)->buffer, path, request.data_in);
		err = dispatch(trail->mover, batch, &request, channel);
		trail_set(trail, xasprintf("%.*s", PATH_MAX, channel_memory(channel)->buffer), xstrdup(""));
		trail->at.in_mount = false;
		batch_free(batch);
		channel_put(channel);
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
		char *above = path_parent(trail->mover->options.mount);

		err = trail_jump(trail, xasprintf("%s%s", above, rest));
		free(above);
		return err ? err : 1;
	}
	if (!strcmp(name, "..")) {
		trail_set(trail, path_parent(dir.path), xstrdup(rest));
		return 0;
	}
	err = mount_find_dir(&dir);
	if (!err)
		err = mount_look_up(dir.ino, name, &found);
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

int mount_follow(struct mover *mover, const struct batch *batch, const struct item *item, struct folder *found)
{
	struct trail trail = { mover, { xstrdup(batch->dir[SOURCE].path), 0, true }, xstrdup(item->name[SOURCE]) };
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
