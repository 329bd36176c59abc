/*
 * How daemons are named and reached on a host.
 *
 * A daemon's name, "stagefs-UID-TAG-NODE", is both the source of its mount and the address of its control socket. The
 * socket is an abstract one: there is no file that could be planted, cleaned away or left behind. Anyone can connect
 * to such a socket, or take its name once it is free, so both ends ask the kernel who the other is.
 *
 * On it go lines of JSON: {"version", "command", "args"}, answered by any number of {"event"} and empty lines, and then
 * {"reply"} or {"errno", "message"}.
 */
#ifndef STAGEFS_CONTROL_NAMES_H
#define STAGEFS_CONTROL_NAMES_H

#include <sys/types.h>

#include "fs/base/util.h"

#define CONTROL_VERSION 1
#define TAG_LEN 20

/* Names one run of a job, in hex: a hash of the batch job's ID, then a random part. It is no secret. */
struct tag {
	char text[TAG_LEN + 1];
};

struct tag tag_new(const char *batch_id);
bool tag_parse(const char *text, struct tag *tag);
bool tag_equal(const struct tag *a, const struct tag *b);
/* Whether that batch job started it; for NULL, whether none did. */
bool tag_of_batch(const struct tag *tag, const char *batch_id);

struct daemon_name {
	char text[64];
};

struct daemon_id {
	uid_t uid;
	struct tag tag;
	uint32_t node;
};

/* The ID in names: the user's outside this user namespace, so that `unshare -r` changes none. */
uid_t outer_uid(void);
/* Of one of this user's daemons. */
struct daemon_name daemon_name(const struct tag *tag, uint32_t node);
bool daemon_name_parse(const char *name, struct daemon_id *id);

/* Each returns a descriptor that never blocks, or -errno. Connecting to another user's socket gives -EPERM. */
int socket_listen(const char *name);
int socket_connect(const char *name);
/* Returns the process at the other end (0 if it is in another PID namespace), or -EPERM if it is another user's. */
pid_t socket_peer(int fd);
/* Whether a daemon has the name. One that is dying is waited for, and a stopped one counts. Blocks. */
bool daemon_lives(const char *name);
/* Calls `fn` for each socket of this network namespace that has the name of one of this user's daemons. */
void daemons_here(void (*fn)(const struct daemon_id *id));

#endif
