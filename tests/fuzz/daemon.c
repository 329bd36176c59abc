#include "tests/fuzz/daemon.h"

#include <fcntl.h>
#include <ftw.h>
#include <netinet/in.h>
#include <sanitizer/common_interface_defs.h>
#include <sanitizer/lsan_interface.h>
#include <signal.h>
#include <sodium.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "fs/client/open_file.h"
#include "fs/client/vfs.h"
#include "fs/cluster/address.h"
#include "fs/control/server.h"
#include "fs/net/broadcast.h"
#include "fs/net/funnel.h"
#include "fs/net/rpc.h"
#include "fs/net/tcp.h"
#include "fs/node/node.h"
#include "fs/node/store.h"
#include "staging/prefetch/replication.h"
#include "staging/transfer/staging.h"
#include "tools/stagefsd/node.h"

#define INPUTS_PER_CHILD 300
#define INPUT_MOST_BYTES 65536

struct sockaddr_storage node_addresses[NR_NODES];

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's and the compiler's names */
extern uint8_t __start___sancov_cntrs[], __stop___sancov_cntrs[];
static uint8_t *const counters = __start___sancov_cntrs, *const counters_end = __stop___sancov_cntrs;

int __wrap_posix_spawn(void);
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t len);
int __real_connect(int fd, const struct sockaddr *address, socklen_t len);

/* A message may give a node another address, which must never be dialled. */
int __wrap_connect(int fd, const struct sockaddr *address, socklen_t len)
{
	bool is_ours = address->sa_family == AF_UNIX;

	for (int n = 0; n < NR_NODES; n++)
		is_ours |= len == sizeof(struct sockaddr_in) && memcmp(address, &node_addresses[n], len) == 0;
	if (is_ours)
		return __real_connect(fd, address, len);
	errno = ECONNREFUSED;
	return -1;
}

/* The worker would act on whatever paths an input names. */
int __wrap_posix_spawn(void)
{
	return EPERM;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

struct daemon_name control_name;

static struct {
	pid_t pid;
	int fd;
	char *store;
	uint8_t *counters; /* shared */
} child;

static json_t *table_row(const struct sockaddr_storage *address)
{
	return json_pack("{s:s, s:s, s:i}", "host", "host", "address", LOOPBACK_ADDRESS, "port", address_port(address));
}

static void listen_and_make_table(void)
{
	const struct sockaddr_in loopback = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	int deaf = socket(AF_INET, SOCK_STREAM, 0);
	socklen_t len = sizeof(loopback);
	json_t *table;

	for (int n = 0; n < NR_NODES; n++)
		memcpy(&node_addresses[n], &loopback, len);
	MUST(tcp_init(true) == 0);
	MUST(rpc_listen(&node_addresses[0], len) == 0);
	/* It stays bound, so that the port is nobody else's. */
	MUST(bind(deaf, (struct sockaddr *)&node_addresses[1], len) == 0);
	MUST(getsockname(deaf, (struct sockaddr *)&node_addresses[1], &len) == 0);
	table = json_pack("[o, o]", table_row(&node_addresses[0]), table_row(&node_addresses[1]));
	MUST(table_read(table));
	json_decref(table);
}

static int serve(void *arg)
{
	struct reason why;

	(void)arg;
	job.copies = 2;
	MUST(store_open(job.store_path, &why) == 0);
	/* It keeps its ward's second copy, but nobody could keep its own. */
	job.copies = 1;
	node.store_is_open = true;
	listen_and_make_table();
	MUST(fs_init() == 0);
	staging_init();
	replication_init();
	queries_init();
	report_init();
	broadcast_serve();
	funnel_serve();
	MUST(control_start(control_name.text, &why) == 0 && rpc_start() == 0);
	fs_recover();
	return 0;
}

static void start_daemon(void)
{
	MUST(sodium_init() >= 0);
	randombytes_buf(job.secret, sizeof(job.secret));
	job.timeout_ns = NS_PER_S;
	job.capacity_bytes = 16 * MIB;
	job.store_path = job.disk_paths[job.nr_disks++] = child.store;
	job.mount_path = node.options.text[OPTION_MOUNT] = "/mount";
	node.host = "host";
	node.tag = tag_new(NULL);
	control_name = daemon_name(&node.tag, 0);
	job.nr_nodes = NR_NODES;
	MUST(loop_start() == 0 && loop_call(serve, NULL) == 0);
}

static uint64_t make(uint64_t dir, const char *name, uint32_t mode)
{
	const struct new_inode what = { .mode = mode | 0700, .target = S_ISLNK(mode) ? "a" : NULL };
	struct found found;

	return dir && vfs_make(FROM_DAEMON, dir, name, &what, &found) == 0 ? found.attr.ino : 0;
}

/* Earlier inputs may have filled the store, or damaged the root. */
static int make_playground(void *arg)
{
	static unsigned int serial;
	struct playground *ground = arg;
	struct handle *handle;

	snprintf(ground->name, sizeof(ground->name), "%u", serial++);
	ground->dir = make(ROOT_INO, ground->name, S_IFDIR);
	ground->file = make(ground->dir, "a", S_IFREG);
	ground->subdir = make(ground->dir, "b", S_IFDIR);
	ground->link = make(ground->dir, "c", S_IFLNK);
	if (!ground->file || vfs_open(FROM_DAEMON, ground->file, O_WRONLY, &handle) != 0)
		return -EIO;
	vfs_write(handle, "content", 7, 0);
	return vfs_close(handle);
}

/* Other threads go on counting. */
__attribute__((no_sanitize("address", "coverage"))) static void move_counters(uint8_t *to, uint8_t *from)
{
	for (ptrdiff_t i = 0; i < counters_end - counters; i++) {
		to[i] = from[i];
		from[i] = 0;
	}
}

static _Noreturn void child_main(int fd, bool (*play)(struct input *, const struct playground *))
{
	static uint8_t bytes[1 + INPUT_MOST_BYTES];
	bool goes_on = true;
	ssize_t got;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	signal(SIGABRT, SIG_DFL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	__sanitizer_set_death_callback(NULL);
	start_daemon();
	for (int count = 1; goes_on && (got = read(fd, bytes, sizeof(bytes))) > 0; count++) {
		struct input input = { bytes + 1, (size_t)got - 1 };
		struct playground ground;

		goes_on = loop_call(make_playground, &ground) == 0;
		move_counters(child.counters, counters);
		goes_on = goes_on && play(&input, &ground);
		move_counters(child.counters, counters);
		if (goes_on && count == INPUTS_PER_CHILD)
			MUST(__lsan_do_recoverable_leak_check() == 0);
		goes_on &= count < INPUTS_PER_CHILD;
		MUST(write(fd, &goes_on, sizeof(goes_on)) == sizeof(goes_on));
	}
	_exit(0);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *where)
{
	(void)info, (void)type, (void)where;
	return remove(path);
}

static void end_child(void)
{
	if (!child.pid)
		return;
	kill(child.pid, SIGKILL);
	waitpid(child.pid, NULL, 0);
	close(child.fd);
	nftw(child.store, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
	free(child.store);
	child.pid = 0;
}

static void start_child(bool (*play)(struct input *, const struct playground *))
{
	int ends[2];

	if (!child.counters) {
		child.counters = mmap(NULL, (size_t)(counters_end - counters), PROT_READ | PROT_WRITE,
				      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		MUST(child.counters != MAP_FAILED && atexit(end_child) == 0);
	}
	child.store = xasprintf("%s/stagefs-fuzz-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
	MUST(mkdtemp(child.store) && socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0);
	child.pid = fork();
	MUST(child.pid >= 0);
	close(ends[!!child.pid]);
	if (!child.pid)
		child_main(ends[1], play);
	child.fd = ends[0];
}

void daemon_play(bool (*play)(struct input *input, const struct playground *ground), const uint8_t *data, size_t size)
{
	/* An empty packet would look like the end. */
	struct iovec pieces[] = { { "", 1 }, { (void *)data, MIN(size, INPUT_MOST_BYTES) } };
	bool goes_on = false, daemon_lived;
	ssize_t got;

	if (!child.pid)
		start_child(play);
	sendmsg(child.fd, &(struct msghdr){ .msg_iov = pieces, .msg_iovlen = 2 }, MSG_NOSIGNAL);
	while ((got = read(child.fd, &goes_on, sizeof(goes_on))) < 0 && errno == EINTR)
		;
	daemon_lived = got == sizeof(goes_on);
	if (!goes_on)
		end_child();
	move_counters(counters, child.counters);
	MUST(daemon_lived);
}
