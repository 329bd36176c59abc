#include "fs/base/crash.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/log.h"

static const char *armed;
static size_t armed_len;
static atomic_long passes_left;

static void arm(void)
{
	armed = getenv("STAGEFS_TEST_CRASH");
	armed_len = armed ? strcspn(armed, ":") : 0;
	passes_left = armed && armed[armed_len] ? strtol(armed + armed_len + 1, NULL, 10) : 1;
}

void crash_point(const char *name)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, arm);
	if (!armed || strncmp(name, armed, armed_len) != 0 || name[armed_len] || --passes_left)
		return;
	log_error("crash point %s", name);
	kill(getpid(), SIGKILL);
}
