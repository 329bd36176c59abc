#include "fs/base/thread.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "fs/base/util.h"

#define THREAD_STACK_BYTES MIB
#define ALWAYS_ALLOWED 4
#define SHARE_OF_LIMIT 16

int thread_start(void *(*fn)(void *arg), void *arg)
{
	static atomic_uint nr_started;
	struct rlimit tasks = { RLIM_INFINITY, RLIM_INFINITY };
	sigset_t all, before;
	pthread_attr_t attr;
	pthread_t id;
	int err;

	getrlimit(RLIMIT_NPROC, &tasks);
	if (nr_started >= MAX(ALWAYS_ALLOWED, tasks.rlim_cur / SHARE_OF_LIMIT))
		return -EAGAIN;
	pthread_attr_init(&attr);
	pthread_attr_setstacksize(&attr, THREAD_STACK_BYTES);
	pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	err = pthread_create(&id, &attr, fn, arg);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	pthread_attr_destroy(&attr);
	nr_started += !err;
	return -err;
}
