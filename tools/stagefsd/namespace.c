/*
 * Only a process with one thread can enter a user namespace, and the daemon must go on seeing the backing directory
 * and its files' true owners. So a helper sets the namespace up, hands back its descriptors, and ends.
 */
#include "tools/stagefsd/namespace.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sched.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/base/mountinfo.h"
#include "fs/cluster/address.h"
#include "fs/cluster/launcher.h"
#include "fs/control/lines.h"
#include "fs/control/namespace.h"
#include "fs/control/server.h"
#include "tools/stagefsd/mount_point.h"
#include "tools/stagefsd/node.h"

/* A node may be rebuilt on another host. */
#define ADDRESSES_NS (60 * NS_PER_S)

struct descriptors {
	int user_fd, mount_fd;
	struct inner_mount mount; /* sent only if there is one */
};

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(sizeof(struct descriptors))];
};

static struct {
	int user_fd, mount_fd;
	int64_t inode;	   /* 0 while there is none */
	json_t *addresses; /* as keys: those of every network of every node, once they are needed */
	json_t *seen;	   /* the words that "first" has been asked of */
} held;

static int write_own(const char *name, char *text)
{
	char *path = xasprintf("/proc/self/%s", name);
	const int fd = open(path, O_WRONLY | O_CLOEXEC), err = fd < 0 || write(fd, text, strlen(text)) < 0 ? -errno : 0;

	if (fd >= 0)
		close(fd);
	free(path);
	free(text);
	return err;
}

/* The user keeps their own IDs, and so loses all capabilities at the next exec. */
static int unshare_as_user(void)
{
	const uid_t uid = geteuid();
	const gid_t gid = getegid();
	int err = unshare(CLONE_NEWUSER | CLONE_NEWNS) ? -errno : write_own("setgroups", xstrdup("deny"));

	if (!err)
		err = write_own("uid_map", xasprintf("%u %u 1", uid, uid));
	return err ? err : write_own("gid_map", xasprintf("%u %u 1", gid, gid));
}

int namespace_unshare(struct reason *why)
{
	int err = unshare(CLONE_NEWNS) ? unshare_as_user() : 0;

	/* What the host mounts later, as autofs does, still arrives. */
	if (!err && mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) != 0)
		err = -errno;
	if (!err)
		return 0;
	return reason_set(why, err, "cannot make a user namespace: %s",
			  err == -ENOSPC ? "the site's user.max_user_namespaces allows no more" : strerror(-err));
}

/* The kernel takes only a device that was opened in the same user namespace, and older ones clone only to such a one.
 */
int namespace_mount(const char *path, const char *source, struct inner_mount *inner, struct reason *why)
{
	char *options;
	bool failed;

	inner->device_fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);
	inner->spare_fd = open("/dev/fuse", O_RDWR | O_NONBLOCK | O_CLOEXEC);
	options = xasprintf("fd=%d,rootmode=%o,user_id=%u,group_id=%u,default_permissions", inner->device_fd, S_IFDIR,
			    geteuid(), getegid());
	failed = inner->device_fd < 0 || inner->spare_fd < 0 ||
		 mount(source, path, STAGEFS_MOUNT_TYPE, MS_NOSUID | MS_NODEV | MS_NOATIME, options) != 0 ||
		 (inner->root_fd = open(path, O_PATH | O_CLOEXEC)) < 0;
	if (failed)
		reason_set(why, -errno, "cannot mount in a user namespace: %s", strerror(errno));
	free(options);
	return failed ? -EIO : 0;
}

static int set_up(const json_t *order, struct descriptors *made, struct reason *why)
{
	char *path = json_get_bytes(order, "mount"), *directory = json_get_bytes(order, "directory");
	const json_t *neighbour = json_object_get(order, "neighbour");
	int err = neighbour ? namespace_join(neighbour, why) : namespace_unshare(why);

	if (!err && *json_get_word(order, "source"))
		err = namespace_mount(path, json_get_word(order, "source"), &made->mount, why);
	if (!err && directory && mount(path, directory, NULL, MS_BIND, NULL) != 0)
		err = reason_set(why, -errno, "cannot mount over it: %s", strerror(errno));
	made->user_fd = open("/proc/self/ns/user", O_RDONLY | O_CLOEXEC);
	made->mount_fd = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
	if (!err && (made->user_fd < 0 || made->mount_fd < 0))
		err = reason_set(why, -errno, "cannot open /proc/self/ns: %s", strerror(errno));
	free(directory);
	free(path);
	return err;
}

/* Answers on standard output, which is a socket: the reason, or an empty one with the descriptors. */
int namespace_helper_main(int argc, char **argv)
{
	json_t *order = argc == 1 ? line_decode("", argv[0]) : NULL;
	struct descriptors made = { .mount.device_fd = -1 };
	struct reason why = { "" };
	const int err = order ? set_up(order, &made, &why) : reason_set(&why, -EPROTO, "the helper got no order");
	const size_t len = made.mount.device_fd < 0 ? offsetof(struct descriptors, mount) : sizeof(made);
	union rights rights = { .header = { CMSG_LEN(len), SOL_SOCKET, SCM_RIGHTS } };
	const struct msghdr message = { .msg_iov = &(struct iovec){ &why, sizeof(why) },
					.msg_iovlen = 1,
					.msg_control = err ? NULL : &rights,
					.msg_controllen = err ? 0 : CMSG_SPACE(len) };

	memcpy(CMSG_DATA(&rights.header), &made, len);
	json_decref(order);
	return sendmsg(STDOUT_FILENO, &message, 0) < 0 || err;
}

static int hear_helper(int fd, struct descriptors *made, struct reason *why)
{
	union rights rights = { .room = { 0 } };
	struct msghdr message = { .msg_iov = &(struct iovec){ why, sizeof(*why) },
				  .msg_iovlen = 1,
				  .msg_control = &rights,
				  .msg_controllen = sizeof(rights) };

	if (TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC)) <= 0 || message.msg_flags & MSG_CTRUNC)
		return reason_set(why, -EIO, "the process that makes the namespace gave no answer");
	if (!CMSG_FIRSTHDR(&message))
		return -EPERM;
	memcpy(made, CMSG_DATA(&rights.header), rights.header.cmsg_len - CMSG_LEN(0));
	return 0;
}

static int run_helper(const json_t *order, struct descriptors *made, struct reason *why)
{
	char *words[] = { "stagefsd", NAMESPACE_HELPER_FLAG, line_encode("", order), NULL };
	int ends[2] = { -1, -1 }, err = socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? -errno : 0;
	posix_spawn_file_actions_t actions;
	pid_t pid = 0;

	posix_spawn_file_actions_init(&actions);
	if (!err)
		err = -posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
	if (!err)
		err = -posix_spawn(&pid, "/proc/self/exe", &actions, NULL, words, environ);
	posix_spawn_file_actions_destroy(&actions);
	close_once(&ends[1]);
	if (err) {
		reason_set(why, err, "cannot start the process that makes the namespace: %s", strerror(-err));
	} else {
		err = hear_helper(ends[0], made, why);
		waitpid(pid, NULL, 0);
	}
	close_once(&ends[0]);
	free(words[2]);
	return err;
}

static int hold(void *arg)
{
	const struct descriptors *made = arg;
	struct stat info = { 0 };

	fstat(made->mount_fd, &info);
	held.user_fd = made->user_fd;
	held.mount_fd = made->mount_fd;
	held.inode = (int64_t)info.st_ino;
	fiber_spawn(outsiders_watch, NULL);
	return 0;
}

int namespace_make(const char *source, struct inner_mount *mount, struct reason *why)
{
	json_t *order = json_pack("{s:o, s:s?, s:o}", "mount", json_bytes(job.mount_path), "source", source,
				  "directory", json_bytes(node.options.in_place ? job.backing_path : NULL));
	int lock_fd = lock_mount_point(node.tag.text), err;
	struct descriptors made = { 0 };
	json_t *neighbour = NULL;

	/* Every other node's mount point would be a bare directory in a namespace of one node's. In place, one will do.
	 */
	if (!node.options.in_place && !namespace_find(&node.tag, NULL, true, &neighbour, why) &&
	    json_get_int(neighbour, "inner"))
		json_object_set(order, "neighbour", neighbour);
	err = run_helper(order, &made, why);
	if (!err)
		loop_call(hold, &made);
	if (mount)
		*mount = made.mount;
	close_once(&lock_fd);
	json_decref(neighbour);
	json_decref(order);
	return err;
}

/* Sites give a host a name for each network, such as n01.cluster and n01-ib. */
static bool is_name_of(const char *name, const char *host)
{
	const size_t len = strcspn(host, ".");
	struct address address;

	if (address_parse(host, &address) == 0)
		return strcmp(name, host) == 0;
	return strncmp(name, host, len) == 0 && strchr(".-", name[len]);
}

static bool has_node_called(const json_t *names)
{
	const json_t *name;
	size_t i;

	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		char address[NI_MAXHOST] = "";

		getnameinfo((struct sockaddr *)&job.nodes[n].address, job.nodes[n].address_len, address,
			    sizeof(address), NULL, 0, NI_NUMERICHOST);
		json_array_foreach(names, i, name)
			if (json_is_string(name) && (is_name_of(json_string_value(name), job.nodes[n].host) ||
						     strcmp(json_string_value(name), address) == 0))
				return true;
	}
	return false;
}

static int serve_addresses(struct control_call *call, json_t *args, json_t *reply)
{
	struct ifaddrs *all;

	(void)call, (void)args;
	if (getifaddrs(&all) != 0)
		return -errno;
	for (const struct ifaddrs *at = all; at; at = at->ifa_next) {
		char text[NI_MAXHOST];

		if (at->ifa_addr && !getnameinfo(at->ifa_addr, sizeof(struct sockaddr_in6), text, sizeof(text), NULL, 0,
						 NI_NUMERICHOST))
			json_object_set_new(reply, text, json_true());
	}
	freeifaddrs(all);
	return 0;
}

/* A node may go by any name on a network that the job does not use. */
static bool has_node_at(const json_t *names)
{
	static struct mutex asking;
	static int64_t due_ns;
	const json_t *name;
	size_t i;

	mutex_lock(&asking);
	if (monotonic_ns() >= due_ns) {
		struct control_group group = control_group_begin();
		json_t *args = json_object();

		group.net.patience_ms = BROADCAST_HURRIED_MS;
		control_ask_all(&group, "addresses", args);
		json_decref(held.addresses);
		held.addresses = args;
		for (uint32_t n = 0; n < job.nr_nodes; n++)
			json_object_update(held.addresses, group.replies[n]);
		control_group_end(&group);
		due_ns = monotonic_ns() + ADDRESSES_NS;
	}
	mutex_unlock(&asking);
	json_array_foreach(names, i, name)
		if (json_is_string(name) && json_object_get(held.addresses, json_string_value(name)))
			return true;
	return false;
}

static bool is_first(const char *word)
{
	if (!held.seen)
		held.seen = json_object();
	return !json_object_get(held.seen, word) && !json_object_set_new(held.seen, word, json_true());
}

/* "hosts" asks whether one of these names is a node's; "first", whether nobody here has asked of this word yet. */
static int serve_here(struct control_call *call, json_t *args, json_t *reply)
{
	const json_t *hosts = json_object_get(args, "hosts");

	if (!held.inode && (node.options.in_place || !node.mounted))
		return control_fail(call, -ENOENT, "its daemon has no mount");
	json_object_update_new(reply, json_pack("{s:i, s:i, s:i, s:I, s:I, s:o}", "pid", (int)getpid(), "user",
						held.user_fd, "mnt", held.mount_fd, "inner", (json_int_t)held.inode,
						"outer", (json_int_t)namespace_inode("mnt"), "directory",
						json_bytes(node.options.in_place ? job.backing_path : NULL)));
	if (hosts)
		json_object_set_new(reply, "is_node", json_boolean(has_node_called(hosts) || has_node_at(hosts)));
	if (json_get_bool(args, "outsiders"))
		json_object_set_new(reply, "outsider", outsiders_ended());
	if (*json_get_word(args, "first"))
		json_object_set_new(reply, "first", json_boolean(is_first(json_get_word(args, "first"))));
	return 0;
}

/* Whether any node has one; and with "outsiders", a program that was ended for running outside. */
static int serve_anywhere(struct control_call *call, json_t *args, json_t *reply)
{
	struct control_group group = control_group_begin();
	bool any = false;

	(void)call;
	group.net.patience_ms = json_get_bool(args, "outsiders") ? BROADCAST_HURRIED_MS : 0;
	control_ask_all(&group, "namespace", args);
	for (uint32_t n = 0; n < job.nr_nodes; n++) {
		json_t *outsider = json_object_get(group.replies[n], "outsider");

		any |= json_get_int(group.replies[n], "inner") != 0;
		if (json_is_string(outsider))
			json_object_update_new(reply, json_pack("{s:O, s:o}", "outsider", outsider, "host",
								json_bytes(job.nodes[n].host)));
	}
	control_group_end(&group);
	return json_object_set_new(reply, "any", json_boolean(any));
}

void namespace_init(void)
{
	control_serve("addresses", serve_addresses);
	control_serve("namespace", serve_here);
	control_serve("namespace-anywhere", serve_anywhere);
}
