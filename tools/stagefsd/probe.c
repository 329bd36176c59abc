/*
 * Trials for `stagectl doctor`, made with the daemon's own libraries and code, so that they tell what `up` would meet.
 * Each has a process to itself, since a driver or a seccomp filter may hang or kill it.
 */
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>
#ifdef HAVE_LIBURING
#include <liburing.h>
#endif

#include "fs/base/clock.h"
#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "fs/fuse/device.h"
#include "fs/net/fabric.h"
#include "tools/stagefsd/namespace.h"
#include "tools/stagefsd/node.h"

#define INIT_WAIT_NS (5 * NS_PER_S)

/* Returns 0 if the kernel takes a file in `store` for passthrough, or -errno. */
static int try_backing_file(const char *store)
{
	char *path = xasprintf("%s/.stagefs-doctor-XXXXXX", store);
	int fd = mkstemp(path), id = -EROFS;

	if (fd >= 0) {
		unlink(path);
		id = device_backing_open(fd);
		close(fd);
	}
	free(path);
	return MIN(id, 0);
}

static int greet_kernel(int fd, struct features *features)
{
	const int err = wait_ready(fd, POLLIN, awake_ns() + INIT_WAIT_NS);

	return err ? err : device_start(fd, true, features);
}

static int try_session(int fd, const char *store, json_t *found)
{
	struct features features = { 0 };
	const int err = greet_kernel(fd, &features);

	json_object_set_new(found, "passthrough_error",
			    json_integer(features.passthrough ? -try_backing_file(store) : ENOSYS));
	json_object_set_new(found, "direct_mmap", json_boolean(features.direct_mmap));
	device_stop();
	return err;
}

/* Any directory will do, since nobody else sees the mount. Detached, it lasts for as long as its root is open. */
static int probe_namespace(const char *store, json_t *found)
{
	struct inner_mount inner;
	struct reason why;
	int err = namespace_unshare(&why);

	json_object_set_new(found, "unshared", json_boolean(!err));
	if (!err)
		err = namespace_mount("/proc", "stagefs-doctor", &inner, &why);
	if (err) {
		fputs(why.text, stderr);
		return err;
	}
	umount2("/proc", MNT_DETACH);
	return try_session(inner.device_fd, store, found);
}

/* libfuse and fusermount3 say on standard error why they failed. */
static int probe_mount(const char *point, const char *store, json_t *found)
{
	static const struct fuse_lowlevel_ops no_ops;
	char *words[] = { "stagefsd", "-o", "default_permissions,subtype=stagefs-doctor", NULL };
	struct fuse_args args = FUSE_ARGS_INIT(ARRAY_SIZE(words) - 1, words);
	struct fuse_session *session = fuse_session_new(&args, &no_ops, sizeof(no_ops), NULL);
	int err = session && fuse_session_mount(session, point) == 0 ? 0 : -EIO;

	if (!err) {
		err = try_session(fuse_session_fd(session), store, found);
		json_object_set_new(found, "libfuse", json_bytes(fuse_pkgversion()));
		fuse_session_unmount(session);
	}
	if (session)
		fuse_session_destroy(session);
	fuse_opt_free_args(&args);
	return err;
}

static int probe_io_uring(void)
{
#ifdef HAVE_LIBURING
	struct io_uring ring;
	int err = io_uring_queue_init(8, &ring, 0);

	if (err)
		return err;
	err = ring.features & IORING_FEAT_RW_CUR_POS ? 0 : -ENOSYS;
	io_uring_queue_exit(&ring);
	return err;
#else
	return -ELIBACC;
#endif
}

static void add_provider(void *names, const char *name)
{
	json_object_set_new(names, name, json_true());
}

static int probe_fabric(json_t *found)
{
	json_t *names = json_object();
	struct reason why = { "" };
	int err = fabric_list_providers(add_provider, names, &why);

	fputs(why.text, stderr);
	json_object_set_new(found, "providers", names);
	return err;
}

int probe_main(int argc, char **argv)
{
	json_t *found = json_object();
	int err = -EINVAL;
	char *line;

	if (argc == 3 && strcmp(argv[0], "mount") == 0)
		err = probe_mount(argv[1], argv[2], found);
	else if (argc == 2 && strcmp(argv[0], "namespace") == 0)
		err = probe_namespace(argv[1], found);
	else if (argc == 1 && strcmp(argv[0], "io_uring") == 0)
		err = probe_io_uring();
	else if (argc == 1 && strcmp(argv[0], "fabric") == 0)
		err = probe_fabric(found);
	json_object_set_new(found, "error", json_integer(-err));
	line = line_encode(PROBE_MARK, found);
	printf("\n%s", line);
	free(line);
	json_decref(found);
	return fflush(stdout) != 0;
}
