/* Ways of sharing one descriptor, for a process that has the preload library. Each case checks its own result. */
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define NR_WRITERS 3
#define NR_RECORDS 6000
#define NR_FOLLOWED 2000
#define RECORD_WORDS 75 /* so that records straddle pages and chunks */

struct record {
	int writer, number, filling[RECORD_WORDS - 2];
};

static int fd;
static atomic_int written[NR_WRITERS], nr_read;
static atomic_bool finished;

static void fail(int line, const char *condition)
{
	fprintf(stderr, "line %d: not so: %s (%m)\n", line, condition);
	_exit(1);
}

static int create(const char *name)
{
	int new_fd = open(name, O_RDWR | O_CREAT, 0644);

	CHECK(new_fd >= 0);
	return new_fd;
}

static int nr_store_files(void)
{
	int count = 0;

	for (int n = 0; n < 1100; n++) {
		char link[32], target[1024] = "";

		snprintf(link, sizeof(link), "/proc/self/fd/%d", n);
		count += readlink(link, target, sizeof(target) - 1) > 0 && strstr(target, "/stagefs-");
	}
	return count;
}

static void put(int to, int writer)
{
	struct record record = { writer, written[writer]++, { 0 } };

	record.filling[RECORD_WORDS - 3] = record.number;
	CHECK(write(to, &record, sizeof(record)) == sizeof(record));
}

static void *put_all(void *counter)
{
	for (int i = 0; i < NR_RECORDS; i++)
		put(fd, (int)((atomic_int *)counter - written));
	return NULL;
}

/* Every record is whole, and each writer's are all there, in order. */
static void verify(void)
{
	int seen[NR_WRITERS] = { 0 };
	struct record record;
	off_t at = 0;

	CHECK(nr_store_files() > 0);
	for (; pread(fd, &record, sizeof(record), at) > 0; at += sizeof(record)) {
		CHECK(record.writer >= 0 && record.writer < NR_WRITERS);
		CHECK(record.number == seen[record.writer]++ && record.filling[RECORD_WORDS - 3] == record.number);
	}
	for (int i = 0; i < NR_WRITERS; i++)
		CHECK(seen[i] == written[i]);
	CHECK(lseek(fd, 0, SEEK_CUR) == at);
}

static void in_threads(void *(*work)(void *))
{
	pthread_t threads[NR_WRITERS];

	for (int i = 0; i < NR_WRITERS; i++)
		CHECK(!pthread_create(&threads[i], NULL, work, &written[i]));
	for (int i = 0; i < NR_WRITERS; i++)
		CHECK(!pthread_join(threads[i], NULL));
}

static void reap(void)
{
	int status;

	CHECK(wait(&status) > 0 && status == 0);
}

static void threads(void)
{
	in_threads(put_all);
	verify();
}

/* The parent, a child with a copy of the descriptor, and a new program. */
static void processes(void)
{
	for (int i = 0; i < 10; i++)
		put(fd, 0);
	if (fork() == 0) {
		fd = dup(fd);
		put_all(&written[1]);
		_exit(0);
	}
	if (fork() == 0) {
		dup2(fd, STDOUT_FILENO);
		execl("/proc/self/exe", "sharing", "heir", NULL);
		_exit(1);
	}
	put_all(&written[0]);
	reap();
	reap();
	written[1] = written[2] = NR_RECORDS;
	verify();
}

static void heir(void)
{
	fd = STDOUT_FILENO;
	put_all(&written[2]);
}

static void on_alarm(int number)
{
	(void)number;
	if (written[1] < NR_RECORDS)
		put(fd, 1);
}

static void signals(void)
{
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = on_alarm, .sa_flags = SA_RESTART }, NULL);
	setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 200 }, { 0, 200 } }, NULL);
	while (written[1] < 200)
		put(fd, 0);
	signal(SIGALRM, SIG_IGN);
	verify();
}

static void *get_all(void *unused)
{
	static atomic_bool seen[NR_RECORDS];
	struct record record;

	while (read(fd, &record, sizeof(record)) == sizeof(record)) {
		CHECK(record.filling[RECORD_WORDS - 3] == record.number &&
		      !atomic_exchange(&seen[record.number], true));
		nr_read++;
	}
	return unused;
}

static void readers(void)
{
	put_all(&written[0]);
	CHECK(lseek(fd, 0, SEEK_SET) == 0);
	in_threads(get_all);
	CHECK(nr_read == NR_RECORDS);
	verify();
}

static void follow(atomic_int *seen)
{
	bool was_finished;
	ssize_t len;
	int number;

	do {
		was_finished = seen[NR_RECORDS];
		len = read(fd, &number, sizeof(number));
		if (len) {
			CHECK(len == sizeof(number));
			seen[number]++;
		}
	} while (len || !was_finished);
}

/* Two processes read at one offset while the file grows. */
static void followers(void)
{
	atomic_int *seen =
		mmap(NULL, (NR_RECORDS + 1) * sizeof(*seen), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	int to;

	CHECK(seen != MAP_FAILED);
	for (int i = 0; i < 2; i++) {
		if (fork() == 0) {
			follow(seen);
			_exit(0);
		}
	}
	to = create("f");
	for (int i = 0; i < NR_FOLLOWED; i++) {
		CHECK(write(to, &i, sizeof(i)) == sizeof(i));
		if (i % 4 == 0)
			usleep(1);
	}
	seen[NR_RECORDS] = true;
	reap();
	reap();
	for (int i = 0; i < NR_FOLLOWED; i++)
		CHECK(seen[i] == 1);
}

/* The kernel ends it at the size limit, after the library would have moved the offset and before any byte is written.
 */
static int die_writing(void *unused)
{
	static char block[65536];

	(void)unused;
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 9, 9 });
	return (int)write(fd, block, sizeof(block));
}

static void check_no_gap(void)
{
	int status;

	CHECK(wait(&status) > 0 && WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ);
	verify();
}

/* The descriptor comes back under a number that was this process's own. */
static void received(void)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(fd))];
	} part = { .header = { CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 }, .msg_iovlen = 1 };
	int ends[2];

	message.msg_control = &part;
	message.msg_controllen = sizeof(part);
	memcpy(CMSG_DATA(&part.header), &fd, sizeof(fd));
	put_all(&written[0]);
	CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && sendmsg(ends[0], &message, 0) == 1);
	if (fork() == 0) {
		closefrom(create("other"));
		CHECK(recvmsg(ends[1], &message, 0) == 1);
		memcpy(&fd, CMSG_DATA(&part.header), sizeof(fd));
		_exit(die_writing(NULL));
	}
	check_no_gap();
}

static int do_nothing(void *unused)
{
	return unused != NULL;
}

/* Calls at the offset use the mount from now on, so the store's file is not opened. */
static void check_shared(void)
{
	reap();
	put_all(&written[0]);
	CHECK(nr_store_files() == 0);
}

static void by_clone(void)
{
	static char stack[65536];

	CHECK(clone(do_nothing, stack + sizeof(stack), SIGCHLD, NULL) > 0);
	check_shared();
}

static void by_execl(void)
{
	if (vfork() == 0) { // NOLINT(clang-analyzer-unix.Vfork): programs do this
		execle("/bin/sh", "sh", "-c", "test $0$1 = $A", "a", "b", NULL, (char *[]){ "A=ab", NULL });
		_exit(1);
	}
	check_shared();
}

static void *fail_to_put(void *unused)
{
	while (!finished)
		CHECK(write(fd, unused, 100) < 0);
	return unused;
}

/* One thread's writes fail, for want of a buffer. */
static void failures(void)
{
	pthread_t thread;

	for (int i = 0; i < 10; i++)
		put(fd, 0);
	CHECK(!pthread_create(&thread, NULL, fail_to_put, NULL));
	put_all(&written[0]);
	finished = true;
	CHECK(!pthread_join(thread, NULL));
	verify();
}

/* What the child does to its descriptors must not reach the parent, whose memory it uses. */
static void after_vfork(void)
{
	int other = create("other");

	put_all(&written[0]);
	if (vfork() == 0) {	 // NOLINT(clang-analyzer-unix.Vfork): programs do this
		dup2(other, fd); // NOLINT(clang-analyzer-unix.Vfork)
		for (int i = 0; i < 10; i++)
			CHECK(write(fd, "x", 1) == 1);
		closefrom(3);
		_exit(0);
	}
	reap();
	put_all(&written[0]);
	CHECK(lseek(other, 0, SEEK_END) == 10 && nr_store_files() == 1);
	verify();
}

static void *put_until_finished(void *unused)
{
	while (!finished)
		put(fd, 0);
	return unused;
}

/* A log is swapped under its writer: each record is in one of the files, and neither has a gap. */
static void swaps(void)
{
	int files[2] = { dup(fd), create("other") }, total = 0;
	struct record record;
	pthread_t thread;

	CHECK(!pthread_create(&thread, NULL, put_until_finished, NULL));
	for (int i = 0; i < 100; i++) {
		for (int goal = written[0] + 20; written[0] < goal;)
			usleep(20);
		CHECK(dup2(files[i % 2], fd) == fd);
	}
	finished = true;
	CHECK(!pthread_join(thread, NULL));
	for (int i = 0; i < 2; i++) {
		int last = -1;

		for (off_t at = 0; pread(files[i], &record, sizeof(record), at) > 0; at += sizeof(record), total++) {
			CHECK(record.number > last);
			last = record.number;
		}
	}
	CHECK(total == written[0] && nr_store_files() > 0);
}

static void *rewrite(void *unused)
{
	while (pwrite(fd, "x", 1, 0) == 1)
		written[0]++;
	return unused;
}

static void cancel(void)
{
	pthread_t thread;
	void *result;

	CHECK(!pthread_create(&thread, NULL, rewrite, NULL));
	while (written[0] < 100)
		usleep(100);
	CHECK(nr_store_files() == 1);
	CHECK(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	CHECK(!close(fd) && nr_store_files() == 0);
}

/* The stream is left for exit() to flush. */
static void leave_open(void)
{
	FILE *stream = fdopen(fd, "w");
	long len = 0;

	CHECK(stream && fseek(stream, 0, SEEK_SET) == 0);
	for (int i = 0; i < 100000; i++)
		len += fprintf(stream, "%d\n", i);
	CHECK(ftell(stream) == len && nr_store_files() == 1);
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} cases[] = { { "threads", threads },	  { "processes", processes }, { "heir", heir },
		      { "signals", signals },	  { "readers", readers },     { "vfork", after_vfork },
		      { "swaps", swaps },	  { "cancel", cancel },	      { "exit", leave_open },
		      { "followers", followers }, { "received", received },   { "clone", by_clone },
		      { "execl", by_execl },	  { "failures", failures } };

	fd = create("f");
	for (size_t i = 0; argc == 2 && i < sizeof(cases) / sizeof(cases[0]); i++) {
		if (strcmp(argv[1], cases[i].name) == 0) {
			cases[i].run();
			return 0;
		}
	}
	return 2;
}
