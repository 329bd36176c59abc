/* Host lists, as schedulers print them and as people write them. */
#ifndef STAGEFS_CLUSTER_HOSTS_H
#define STAGEFS_CLUSTER_HOSTS_H

#include "fs/base/util.h"

#define HOST_NAME_BYTES 255
#define HOST_FILE_MAX_BYTES (64 * MIB)
/* Names before repeats are dropped: a scheduler's file lists a host once for each core. */
#define HOST_MAX_MENTIONS (1U << 22)

/* Each host once, in the order of first mention; at most JOB_MAX_NODES. */
struct host_list {
	char **names;
	uint32_t count;
};

/* Each returns 0 with at least one host, or -errno with an empty list. */
int hosts_parse(const char *text, struct host_list *list, struct reason *why);
int hosts_read_file(const char *path, struct host_list *list, struct reason *why);
/* With commas. The caller frees it. */
char *hosts_join(const struct host_list *list);
void hosts_free(struct host_list *list);

#endif
