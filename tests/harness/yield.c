/*
 * Preloaded into MPICH's ranks. Debian's MPICH waits by calling this function in a loop, so with more ranks and daemons
 * than cores every message would wait for the end of a time slice. Open MPI has a setting that does the same.
 */
#include <dlfcn.h>
#include <sched.h>

unsigned ucp_worker_progress(void *worker);

unsigned ucp_worker_progress(void *worker)
{
	static unsigned (*progress)(void *);
	unsigned events;

	if (!progress)
		progress = (unsigned (*)(void *))dlsym(RTLD_NEXT, "ucp_worker_progress");
	events = progress(worker);
	if (!events)
		sched_yield();
	return events;
}
