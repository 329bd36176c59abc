/* What the kernel, the libraries and the limits allow: FUSE, passthrough, io_uring and fabrics. */
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "tools/stagectl/doctor/doctor.h"

#define ENOUGH_FILES 4096
#define ENOUGH_PROCESSES 512
#define ENOUGH_LOCKED_BYTES (256 * MIB)

static bool check_device(void)
{
	int fd = open("/dev/fuse", O_RDWR | O_CLOEXEC);

	if (fd >= 0) {
		close(fd);
		finding("fuse", VERDICT_OK, NULL, "/dev/fuse can be opened");
		return true;
	}
	finding("fuse", VERDICT_FAILED,
		errno == EACCES
			? "Ask the site to give /dev/fuse its usual mode, 0666."
			: "Ask the site to load the fuse module on compute nodes. In a container, pass /dev/fuse "
			  "in, or run 'stagectl up' outside it.",
		"cannot open /dev/fuse: %s", strerror(errno));
	return false;
}

/* libfuse looks where it was installed, and then in PATH. The caller frees the result. */
static char *find_fusermount(void)
{
	char *all = xasprintf("%s:/usr/bin:/bin", getenv("PATH") ? getenv("PATH") : ""), *rest = all, *path = NULL;

	for (const char *directory; !path && (directory = strsep(&rest, ":"));) {
		path = xasprintf("%s/fusermount3", directory);
		if (access(path, F_OK) != 0) {
			free(path);
			path = NULL;
		}
	}
	free(all);
	return path;
}

/* Why it cannot gain the right to mount, or NULL; and what to do then. */
static const char *fusermount_fault(const char *path, const char **advice)
{
	struct statvfs volume;
	struct stat info;

	*advice = "Ask the site to install its fuse3 package; a copy of your own cannot mount.";
	if (!path)
		return "is not installed";
	if (stat(path, &info) != 0 || info.st_uid != 0 || !(info.st_mode & S_ISUID))
		return "is not set-user-ID root";
	if (statvfs(path, &volume) == 0 && volume.f_flag & ST_NOSUID)
		return "is on a file system that is mounted nosuid";
	*advice = "Ask the site to let you run it: as a rule, by adding you to the group that owns it.";
	if (access(path, X_OK) != 0)
		return "may not be run by you";
	*advice = "Run 'stagectl up' outside the container or sandbox, and bind the mount into it.";
	return prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1 ? "cannot gain privileges here (no_new_privs is set)" : NULL;
}

/* The trial has the last word: root needs no helper, and a site may give it capabilities instead. */
static void check_fusermount(bool mounted, enum verdict if_not)
{
	char *path = find_fusermount();
	const char *advice, *fault = fusermount_fault(path, &advice), *name = path ? path : "fusermount3";

	if (!fault)
		finding("fusermount3", VERDICT_OK, NULL, "%s is set-user-ID root", name);
	else if (mounted)
		finding("fusermount3", VERDICT_NOTE, advice, "%s %s; you can mount, but other users may not", name,
			fault);
	else
		finding("fusermount3", if_not, advice, "%s %s", name, fault);
	free(path);
}

static void check_passthrough(const json_t *trial, const char *store)
{
	static const char without[] =
		"Jobs run without it. 'stagectl exec' gives local reads and writes a direct path.";
	const int err = (int)json_get_int(trial, "passthrough_error");

	if (err == ENOSYS)
		finding("passthrough", VERDICT_NOTE, without, "needs Linux 6.9 or later, with CONFIG_FUSE_PASSTHROUGH");
	else if (!store)
		finding("passthrough", VERDICT_NOTE, "Name a store with --store.", "not tried, for lack of a store");
	else if (err == EPERM)
		finding("passthrough", VERDICT_NOTE, without, "the kernel has it, but only for root (CAP_SYS_ADMIN)");
	else if (err == ELOOP)
		finding("passthrough", VERDICT_NOTE, "Choose a --store that lies directly on a disk.",
			"cannot use %s, which is on a stacked file system such as overlayfs", store);
	else if (err)
		finding("passthrough", VERDICT_NOTE, without, "the kernel refused a file in %s: %s", store,
			strerror(err));
	else
		finding("passthrough", VERDICT_OK, NULL, "works, with the store %s", store);
	if (json_get_bool(trial, "direct_mmap"))
		finding("mmap", VERDICT_OK, NULL, "files that are open for writing can be mapped shared");
	else
		finding("mmap", VERDICT_NOTE,
			"Start programs that use SQLite, LMDB or numpy.memmap with 'stagectl exec'.",
			"before Linux 6.6, a shared mapping of a file that is open for writing needs the preload "
			"library");
}

static void check_namespace(const json_t *trial, bool helper_works)
{
	char *said = json_get_bytes(trial, "said");

	if (!json_get_int(trial, "error"))
		finding("namespace", VERDICT_OK, NULL, "works, so 'stagectl run' can run in place%s",
			helper_works ? "" : ", and mounts in a user namespace instead of through fusermount3");
	else if (json_get_bool(trial, "unshared"))
		finding("namespace", VERDICT_NOTE, "Running in place works where fusermount3 does.", "%s", said);
	else
		finding("namespace", VERDICT_NOTE,
			"Give 'stagectl run' a --mount. To run in place, ask the site to allow user namespaces.", "%s",
			said);
	free(said);
}

bool check_fuse(const char *store, bool point_given)
{
	const bool has_device = check_device();
	json_t *trial = has_device ? try_mount("/tmp", store) : NULL;
	json_t *inner = has_device ? probe("namespace", store ? store : "/tmp", NULL) : NULL;
	const bool run_mounts = inner && !json_get_int(inner, "error");
	char *said;
	bool mounted;

	if (has_device && !trial && store)
		trial = try_mount(store, store);
	mounted = trial && !json_get_int(trial, "error");
	said = json_get_bytes(trial, "said");
	check_fusermount(mounted, run_mounts ? VERDICT_WARNING : VERDICT_FAILED);
	if (mounted)
		finding("trial-mount", VERDICT_OK, NULL, "works, with libfuse %s", json_get_word(trial, "libfuse"));
	else if (has_device) /* A site may allow mounts in some places only. */
		finding("trial-mount", point_given || !trial || run_mounts ? VERDICT_WARNING : VERDICT_FAILED,
			run_mounts ? "Use 'stagectl run', which does without it. 'stagectl up' cannot mount there."
				   : "Show the site this message, or try another place with --mount.",
			"%s", trial ? said : "not tried: no directory can be made in /tmp or a store");
	if (inner)
		check_namespace(inner, mounted);
	if (mounted || run_mounts)
		check_passthrough(mounted ? trial : inner, store);
	free(said);
	json_decref(inner);
	json_decref(trial);
	return has_device;
}

void check_io_uring(void)
{
	json_t *trial = probe("io_uring", NULL, NULL);
	const int err = (int)json_get_int(trial, "error");
	char *said = json_get_bytes(trial, "said");

	if (!err)
		finding("io_uring", VERDICT_OK, NULL, "works");
	else if (err == ELIBACC)
		finding("io_uring", VERDICT_NOTE, "Staging uses threads instead. Build with liburing to have it.",
			"this StageFS was built without liburing");
	else if (err == ECHILD)
		finding("io_uring", VERDICT_WARNING, "Set STAGEFS_NO_IO_URING=1, and staging uses threads instead.",
			"%s", said);
	else
		finding("io_uring", VERDICT_NOTE, "Nothing is needed: staging uses threads instead.", "%s (%s)",
			err == ENOSYS ? "needs Linux 5.6 or later, and no filter against it" : "is not allowed here",
			said);
	free(said);
	json_decref(trial);
}

/* Layers such as "verbs;ofi_rxm" are named after the provider beneath. */
static bool has_hardware(const char *provider)
{
	static const char *const software[] = { "tcp", "net", "udp", "sockets", "shm", "sm2" };
	const size_t len = strcspn(provider, ";");

	for (size_t i = 0; i < ARRAY_SIZE(software); i++)
		if (strlen(software[i]) == len && strncmp(provider, software[i], len) == 0)
			return false;
	return true;
}

void check_fabric(void)
{
	json_t *trial = probe("fabric", NULL, NULL), *names = json_array(), *unused, *row;
	char list[512] = "", *said = json_get_bytes(trial, "said");
	bool hardware = false;
	const char *name;

	json_object_foreach(json_object_get(trial, "providers"), name, unused) {
		size_t len = strlen(list);

		snprintf(list + len, sizeof(list) - len, "%s%s", len ? ", " : "", name);
		json_array_append_new(names, json_string(name));
		hardware |= has_hardware(name);
	}
	if (json_get_int(trial, "error"))
		row = finding("fabric", VERDICT_NOTE, "The default transport, TCP, needs none of this.", "%s", said);
	else if (!*list)
		row = finding("fabric", VERDICT_NOTE, "Stay with the default transport, TCP, or change FI_PROVIDER.",
			      "libfabric has no provider with reliable messages and RMA");
	else if (!hardware)
		row = finding("fabric", VERDICT_NOTE, "Stay with the default transport, TCP.",
			      "libfabric finds no RDMA hardware, only: %s", list);
	else
		row = finding("fabric", VERDICT_OK, "Try 'stagectl up --transport fabric'.", "libfabric offers: %s",
			      list);
	json_object_set_new(row, "providers", names);
	free(said);
	json_decref(trial);
}

struct limit_rule {
	const char *check;
	int resource;
	bool is_raised; /* by the daemon, to the hard limit */
	bool in_bytes;
	uint64_t enough;
	enum verdict if_less;
	const char *advice;
};

static const struct limit_rule limit_rules[] = {
	{ "open-files", RLIMIT_NOFILE, true, false, ENOUGH_FILES, VERDICT_WARNING,
	  "A daemon needs one for each open file and up to four for each node. Ask the site for a higher hard limit "
	  "(ulimit -Hn)." },
	{ "processes", RLIMIT_NPROC, false, false, ENOUGH_PROCESSES, VERDICT_WARNING,
	  "A daemon's threads count too, and a busy one has over 64. Raise it with 'ulimit -u'." },
	{ "file-size", RLIMIT_FSIZE, false, true, RLIM_INFINITY, VERDICT_WARNING,
	  "No file on the mount could be larger. Lift it with 'ulimit -f unlimited'." },
	{ "address-space", RLIMIT_AS, false, true, RLIM_INFINITY, VERDICT_WARNING,
	  "A daemon maps far more than it uses. If 'up' fails for lack of memory, lift it with 'ulimit -v "
	  "unlimited'." },
	{ "locked-memory", RLIMIT_MEMLOCK, false, true, ENOUGH_LOCKED_BYTES, VERDICT_NOTE,
	  "This matters to --transport fabric on RDMA hardware, and to saving files from a failing disk. Lift it with "
	  "'ulimit -l unlimited'." },
};

void check_limits(void)
{
	for (const struct limit_rule *rule = limit_rules; rule < limit_rules + ARRAY_SIZE(limit_rules); rule++) {
		struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };
		char number[24];
		uint64_t value;
		json_t *row;

		getrlimit(rule->resource, &limit);
		value = rule->is_raised ? limit.rlim_max : limit.rlim_cur;
		snprintf(number, sizeof(number), "%llu", (unsigned long long)value);
		if (value == RLIM_INFINITY)
			row = finding(rule->check, VERDICT_OK, NULL, "no limit");
		else
			row = finding(rule->check, value < rule->enough ? rule->if_less : VERDICT_OK,
				      value < rule->enough ? rule->advice : NULL, "at most %s",
				      rule->in_bytes ? size_text(value).text : number);
		json_object_set_new(row, "limit", value > INT64_MAX ? json_null() : json_integer((json_int_t)value));
	}
}
