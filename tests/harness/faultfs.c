/*
 * A stand-in for a parallel file system: shows one directory at another, with faults on demand.
 *
 *   faultfs BACKING MOUNT CONTROL
 *
 * Each file in CONTROL switches something on while it exists, and holds a number:
 *   create, read, write, fsync, close, rename, fsyncdir, symlink, link, setxattr, chmod   fail with that errno
 *   corrupt   flips the first bit of every write
 *   seconds   times have no nanoseconds
 *   rate      reads and writes together move so many KiB a second
 *   delay     opening, listing, reading, writing, flushing and renaming each take so many microseconds more
 *   lookup    and so does looking at a file by its name
 *   lookups   looking at a file by its name is logged too
 *   attributes   changes of modes and times are logged too
 *   seeks     questions about holes are answered and logged, if this is there before the first
 *   hang      reads and writes wait
 * If CONTROL/log exists, reads, writes, flushes and renames are appended to it, with the ID of the process that asked.
 * A read's line ends in the number of its bytes.
 */
#ifndef FUSE_USE_VERSION
#define FUSE_USE_VERSION 31
#endif

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_S 1000000000LL

static int control_fd;

/* The working directory is BACKING. */
static const char *at(const char *path)
{
	return path[1] ? path + 1 : ".";
}

static int result(long value)
{
	return value < 0 ? -errno : (int)value;
}

static int setting(const char *name)
{
	int fd = openat(control_fd, name, O_RDONLY);
	char text[32] = "";

	if (fd < 0)
		return 0;
	if (read(fd, text, sizeof(text) - 1) < 0)
		text[0] = '\0';
	close(fd);
	return (int)strtol(text, NULL, 10);
}

static void record(const char *what, const char *path, const char *other)
{
	int fd = openat(control_fd, "log", O_WRONLY | O_APPEND);

	if (fd < 0)
		return;
	dprintf(fd, "%d %s %s %s\n", fuse_get_context()->pid, what, path, other);
	close(fd);
}

/* Like one link, which all requests queue for. */
static void throttle(size_t bytes)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static int64_t free_ns;
	const int kib_per_s = setting("rate");
	struct timespec time;

	if (!kib_per_s)
		return;
	clock_gettime(CLOCK_MONOTONIC, &time);
	pthread_mutex_lock(&lock);
	if (free_ns < time.tv_sec * NS_PER_S + time.tv_nsec)
		free_ns = time.tv_sec * NS_PER_S + time.tv_nsec;
	free_ns += (int64_t)bytes * NS_PER_S / 1024 / kib_per_s;
	time = (struct timespec){ free_ns / NS_PER_S, free_ns % NS_PER_S };
	pthread_mutex_unlock(&lock);
	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL);
}

static void linger(const char *name)
{
	const int us = setting(name);

	if (us > 0)
		usleep((useconds_t)us);
}

#define UNLESS(fault, call) (setting(fault) ? -setting(fault) : result(call))

static void *do_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
	(void)connection;
	config->use_ino = config->hard_remove = config->direct_io = 1;
	config->entry_timeout = config->attr_timeout = config->negative_timeout = 0;
	return NULL;
}

static int do_getattr(const char *path, struct stat *st, struct fuse_file_info *file)
{
	int err = result(file ? fstat((int)file->fh, st) : lstat(at(path), st));

	if (!file && (err || !S_ISDIR(st->st_mode)))
		linger("lookup");
	if (!file && setting("lookups"))
		record("lookup", path, "");
	if (setting("seconds"))
		st->st_atim.tv_nsec = st->st_mtim.tv_nsec = st->st_ctim.tv_nsec = 0;
	return err;
}

static int do_readdir(const char *path, void *list, fuse_fill_dir_t fill, off_t offset, struct fuse_file_info *file,
		      enum fuse_readdir_flags flags)
{
	DIR *dir = opendir(at(path));

	(void)offset, (void)file, (void)flags;
	linger("delay");
	if (!dir)
		return -errno;
	for (const struct dirent *entry; (entry = readdir(dir));)
		fill(list, entry->d_name, &(struct stat){ .st_ino = entry->d_ino }, 0, 0);
	return closedir(dir);
}

static int do_readlink(const char *path, char *text, size_t size)
{
	memset(text, 0, size);
	return readlink(at(path), text, size - 1) < 0 ? -errno : 0;
}

static int do_create(const char *path, mode_t mode, struct fuse_file_info *file)
{
	int fd = file->flags & O_CREAT && setting("create") ? -setting("create")
							    : result(open(at(path), file->flags & ~O_DIRECT, mode));

	linger("delay");
	file->fh = fd;
	return fd < 0 ? fd : 0;
}

static int do_open(const char *path, struct fuse_file_info *file)
{
	return do_create(path, 0, file);
}

static int do_read(const char *path, char *data, size_t len, off_t offset, struct fuse_file_info *file)
{
	int got = UNLESS("read", pread((int)file->fh, data, len, offset));
	char bytes[16];

	snprintf(bytes, sizeof(bytes), "%d", got > 0 ? got : 0);
	record("read", path, bytes);
	linger("delay");
	while (setting("hang"))
		usleep(10000);
	throttle(got > 0 ? got : 0);
	return got;
}

static off_t do_lseek(const char *path, off_t offset, int whence, struct fuse_file_info *file)
{
	if (!setting("seeks"))
		return -ENOSYS;
	record("seek", path, "");
	offset = lseek((int)file->fh, offset, whence);
	return offset < 0 ? -errno : offset;
}

static int do_write(const char *path, const char *data, size_t len, off_t offset, struct fuse_file_info *file)
{
	const char flipped = (char)(data[0] ^ 1);
	int put;

	record("write", path, "");
	linger("delay");
	while (setting("hang"))
		usleep(10000);
	throttle(len);
	put = UNLESS("write", pwrite((int)file->fh, data, len, offset));
	return put > 0 && setting("corrupt") && pwrite((int)file->fh, &flipped, 1, offset) < 0 ? -errno : put;
}

static int do_flush(const char *path, struct fuse_file_info *file)
{
	(void)path;
	return (fcntl((int)file->fh, F_GETFL) & O_ACCMODE) == O_RDONLY ? 0 : -setting("close");
}

static int do_release(const char *path, struct fuse_file_info *file)
{
	(void)path;
	return close((int)file->fh);
}

static int do_fsync(const char *path, int data_only, struct fuse_file_info *file)
{
	(void)data_only, (void)file;
	record("fsync", path, "");
	linger("delay");
	return -setting("fsync");
}

static int do_fsyncdir(const char *path, int data_only, struct fuse_file_info *file)
{
	(void)data_only, (void)file;
	record("fsyncdir", path, "");
	return -setting("fsyncdir");
}

static int do_rename(const char *from, const char *to, unsigned int flags)
{
	record("rename", from, to);
	linger("delay");
	return flags ? -EINVAL : UNLESS("rename", rename(at(from), at(to)));
}

static int do_mkdir(const char *path, mode_t mode)
{
	record("mkdir", path, "");
	return result(mkdir(at(path), mode));
}

static int do_unlink(const char *path)
{
	return result(unlink(at(path)));
}

static int do_rmdir(const char *path)
{
	return result(rmdir(at(path)));
}

static int do_symlink(const char *text, const char *path)
{
	return UNLESS("symlink", symlink(text, at(path)));
}

static int do_link(const char *from, const char *to)
{
	return UNLESS("link", link(at(from), at(to)));
}

static int do_chmod(const char *path, mode_t mode, struct fuse_file_info *file)
{
	(void)file;
	if (setting("attributes"))
		record("chmod", path, "");
	return UNLESS("chmod", chmod(at(path), mode));
}

static int do_truncate(const char *path, off_t size, struct fuse_file_info *file)
{
	return result(file ? ftruncate((int)file->fh, size) : truncate(at(path), size));
}

static int do_utimens(const char *path, const struct timespec times[2], struct fuse_file_info *file)
{
	(void)file;
	if (setting("attributes"))
		record("utimens", path, "");
	return result(utimensat(AT_FDCWD, at(path), times, AT_SYMLINK_NOFOLLOW));
}

static int do_setxattr(const char *path, const char *name, const char *value, size_t size, int flags)
{
	return UNLESS("setxattr", lsetxattr(at(path), name, value, size, flags));
}

/* Slow calls overlap, as on a real server. From 3.12 on, libfuse would stop at ten threads. */
static void serve(struct fuse *fuse)
{
#if FUSE_USE_VERSION >= 312
	struct fuse_loop_config *config = fuse_loop_cfg_create();

	fuse_loop_cfg_set_max_threads(config, 256);
	fuse_loop_mt(fuse, config);
	fuse_loop_cfg_destroy(config);
#else
	fuse_loop_mt(fuse, 0);
#endif
}

int main(int argc, char **argv)
{
	static const struct fuse_operations operations = {
		.init = do_init,
		.getattr = do_getattr,
		.readdir = do_readdir,
		.readlink = do_readlink,
		.create = do_create,
		.open = do_open,
		.read = do_read,
		.lseek = do_lseek,
		.write = do_write,
		.flush = do_flush,
		.release = do_release,
		.fsync = do_fsync,
		.fsyncdir = do_fsyncdir,
		.rename = do_rename,
		.mkdir = do_mkdir,
		.unlink = do_unlink,
		.rmdir = do_rmdir,
		.symlink = do_symlink,
		.link = do_link,
		.chmod = do_chmod,
		.truncate = do_truncate,
		.utimens = do_utimens,
		.setxattr = do_setxattr,
	};
	struct fuse_args args = FUSE_ARGS_INIT(1, argv);
	struct fuse *fuse;

	if (argc != 4 || chdir(argv[1]) || (control_fd = open(argv[3], O_RDONLY | O_DIRECTORY)) < 0) {
		fputs("usage: faultfs BACKING MOUNT CONTROL, which are three directories, by their absolute paths\n",
		      stderr);
		return 2;
	}
	umask(0);
	fuse = fuse_new(&args, &operations, sizeof(operations), NULL);
	if (!fuse || fuse_set_signal_handlers(fuse_get_session(fuse)) || fuse_mount(fuse, argv[2]))
		return 1;
	puts("mounted");
	fclose(stdout);
	serve(fuse);
	fuse_unmount(fuse);
	/* libfuse never frees a directory whose release is still on its way, which a leak check would report. */
	_exit(0);
}
