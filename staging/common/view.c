/* Where /proc does not say, these differ from everything, which only costs a closer look. */
#include "staging/common/view.h"

#include <stdio.h>
#include <sys/stat.h>

#include "fs/base/table.h"
#include "staging/common/path.h"

uint64_t view_of_host(void)
{
	FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
	char id[64] = "";

	if (file && !fgets(id, sizeof(id), file))
		id[0] = '\0';
	if (file)
		fclose(file);
	return (id[0] ? path_hash(id) : (uint64_t)realtime_ns()) | 1;
}

uint64_t view_of_mounts(void)
{
	struct stat st;

	return table_hash(view_of_host(), stat("/proc/self/ns/mnt", &st) ? (uint64_t)realtime_ns() : st.st_ino);
}
