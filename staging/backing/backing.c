#include "staging/backing/backing.h"

#include "fs/job/job.h"

int backing_start(char *const *excludes, size_t nr_excludes, struct reason *why)
{
	(void)excludes, (void)nr_excludes;
	return job.backing_path ? reason_set(why, -ENOSYS, "--backing is not built yet") : 0;
}

int backing_recover(struct reason *why)
{
	(void)why;
	return 0;
}

int backing_drain(bool (*abandoned)(void *arg), void *arg, json_t *failures, json_t *warnings)
{
	(void)abandoned, (void)arg, (void)failures, (void)warnings;
	return 0;
}

void backing_stop(void)
{
}

json_t *backing_status(void)
{
	return NULL;
}
