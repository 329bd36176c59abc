#include "staging/posix/create.h"

#include <fcntl.h>
#include <pthread.h>

/* All threads share one umask. Those that want the same one go side by side. */
static pthread_rwlock_t umask_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static mode_t umask_now = ~(mode_t)0;

struct creation creation_of(const struct stamp *source, mode_t user_umask)
{
	const mode_t taken = source->marks & MARK_UMASK;

	if (source->marks & MARK_NO_MODE)
		return (struct creation){ ACCESSPERMS, user_umask & (S_IRWXG | S_IRWXO) };
	return (struct creation){ (source->mode & ACCESSPERMS) | taken, taken };
}

static void umask_hold(mode_t mask)
{
	pthread_rwlock_rdlock(&umask_lock);
	if (umask_now == mask)
		return;
	pthread_rwlock_unlock(&umask_lock);
	pthread_rwlock_wrlock(&umask_lock);
	umask(umask_now = mask);
}

static int umask_release(int result)
{
	result = result < 0 ? -errno : result;
	pthread_rwlock_unlock(&umask_lock);
	return result;
}

static int create_new(struct named name, struct creation how)
{
	umask_hold(how.umask);
	return umask_release(
		openat(name.dir_fd, name.name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, how.mode | S_IRUSR | S_IWUSR));
}

int create_file(struct named name, struct creation how)
{
	const int fd = create_new(name, how);

	if (fd != -EEXIST)
		return fd;
	return unlinkat(name.dir_fd, name.name, 0) ? -errno : create_new(name, how);
}

int create_dir(struct named name, struct creation how)
{
	umask_hold(how.umask);
	return umask_release(mkdirat(name.dir_fd, name.name, how.mode | S_IRWXU));
}

static int make_fifo(struct named name, const void *arg)
{
	const struct creation *how = arg;

	umask_hold(how->umask);
	return umask_release(mkfifoat(name.dir_fd, name.name, how->mode));
}

static int make_symlink(struct named name, const void *text)
{
	return or_errno(symlinkat(text, name.dir_fd, name.name));
}

static int make_hard_link(struct named name, const void *arg)
{
	const struct named *existing = arg;

	return or_errno(linkat(existing->dir_fd, existing->name, name.dir_fd, name.name, 0));
}

static int create_special(struct named name, int (*make)(struct named name, const void *arg), const void *arg)
{
	int err = make(name, arg);

	if (err == -EEXIST && !unlinkat(name.dir_fd, name.name, 0))
		err = make(name, arg);
	if (err == -EPERM || err == -EMLINK || err == -EOPNOTSUPP || err == -ENOSYS || err == -EXDEV)
		return -E_CANNOT_KEEP;
	return err;
}

int create_fifo(struct named name, struct creation how)
{
	return create_special(name, make_fifo, &how);
}

int create_symlink(struct named name, const char *text)
{
	return create_special(name, make_symlink, text);
}

int create_hard_link(struct named name, struct named existing)
{
	return create_special(name, make_hard_link, &existing);
}
