/* What a build without libfabric's headers says to --transport fabric. */
#include "fs/net/fabric.h"

int fabric_open(const struct sockaddr_storage *address, bool optional, const struct transport **transport,
		struct reason *why)
{
	(void)address;
	(void)optional;
	(void)transport;
	return reason_set(why, -ENOSYS,
			  "this StageFS was built without libfabric; build it with -Dfabric=enabled, "
			  "or use --transport tcp");
}

int fabric_list_providers(void (*fn)(void *arg, const char *name), void *arg, struct reason *why)
{
	(void)fn;
	(void)arg;
	return fabric_open(NULL, false, NULL, why);
}

void fabric_count(struct fabric_counts *counts)
{
	(void)counts;
}
