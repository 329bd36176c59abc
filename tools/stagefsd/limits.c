/* The limits that a daemon inherits: those under which it cannot work, and those that users should know of. */
#include <sys/resource.h>

#include "fs/base/memory.h"
#include "fs/base/text.h"
#include "staging/common/channels.h"
#include "tools/stagefsd/node.h"

/* Its own, the reserve, and two for each of the staging worker's lanes while that starts. */
#define LEAST_FILES 96
/* The database begins with 2 MiB, and must be able to grow. */
#define LEAST_FILE_BYTES (4 * MIB)
/* The staging worker's lanes, and buffers and stacks for a few requests. */
#define LEAST_SPARE_BYTES (CHANNELS_BYTES + 40 * MIB)

static struct rlimit limit_of(int resource)
{
	struct rlimit limit = { RLIM_INFINITY, RLIM_INFINITY };

	getrlimit(resource, &limit);
	return limit;
}

static void warn(json_t *warnings)
{
	const unsigned long long files = limit_of(RLIMIT_NOFILE).rlim_cur, seconds = limit_of(RLIMIT_CPU).rlim_max;
	const uint64_t file_bytes = limit_of(RLIMIT_FSIZE).rlim_cur;

	if (file_bytes != RLIM_INFINITY)
		json_array_append_new(warnings,
				      json_sprintf("'ulimit -f' lets it write no file past %s, on the mount or off it",
						   size_text(file_bytes).text));
	if (seconds != RLIM_INFINITY)
		json_array_append_new(warnings, json_sprintf("'ulimit -t' kills its daemon after %llu s of processor "
							     "time, which leaves its store for 'up --resume'",
							     seconds));
	if (files < 4ULL * job.nr_nodes)
		json_array_append_new(warnings, json_sprintf("'ulimit -Hn' of %llu is too low for all %u nodes to call "
							     "it at once, and some of them may get EIO",
							     files, job.nr_nodes));
}

int limits_check(json_t *warnings, struct reason *why)
{
	if (limit_of(RLIMIT_NOFILE).rlim_cur < LEAST_FILES)
		return reason_set(why, -EMFILE, "a daemon needs at least %d descriptors; raise 'ulimit -Hn'",
				  LEAST_FILES);
	if (limit_of(RLIMIT_FSIZE).rlim_cur < LEAST_FILE_BYTES)
		return reason_set(why, -EFBIG, "a store needs files of at least %s; raise 'ulimit -f'",
				  size_text(LEAST_FILE_BYTES).text);
	if (!memory_has_room(LEAST_SPARE_BYTES))
		return reason_set(why, -ENOMEM,
				  "a daemon cannot map the memory that it needs; raise 'ulimit -v' and 'ulimit -d'");
	warn(warnings);
	return 0;
}
