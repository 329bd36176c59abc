#include "fs/control/names.h"

#include <fcntl.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/job.h"
#include "fs/control/lines.h"

#define PREFIX "stagefs-"
#define BATCH_BYTES 4

static void hash_batch(const char *batch_id, uint8_t *bytes)
{
	uint8_t hash[crypto_hash_sha256_BYTES] = { 0 };

	if (batch_id)
		crypto_hash_sha256(hash, (const uint8_t *)batch_id, strlen(batch_id));
	memcpy(bytes, hash, BATCH_BYTES);
}

struct tag tag_new(const char *batch_id)
{
	uint8_t bytes[TAG_LEN / 2];
	struct tag tag;

	hash_batch(batch_id, bytes);
	randombytes_buf(bytes + BATCH_BYTES, sizeof(bytes) - BATCH_BYTES);
	sodium_bin2hex(tag.text, sizeof(tag.text), bytes, sizeof(bytes));
	return tag;
}

bool tag_parse(const char *text, struct tag *tag)
{
	if (strspn(text, "0123456789abcdef") != TAG_LEN)
		return false;
	memcpy(tag->text, text, TAG_LEN);
	tag->text[TAG_LEN] = '\0';
	return true;
}

bool tag_equal(const struct tag *a, const struct tag *b)
{
	return strcmp(a->text, b->text) == 0;
}

bool tag_of_batch(const struct tag *tag, const char *batch_id)
{
	uint8_t bytes[BATCH_BYTES];
	char hex[2 * BATCH_BYTES + 1];

	hash_batch(batch_id, bytes);
	sodium_bin2hex(hex, sizeof(hex), bytes, sizeof(bytes));
	return strncmp(tag->text, hex, sizeof(hex) - 1) == 0;
}

uid_t outer_uid(void)
{
	FILE *map = fopen("/proc/self/uid_map", "re");
	uid_t uid = geteuid();
	char line[64], *at;

	while (map && fgets(line, sizeof(line), map)) {
		const unsigned long inner = strtoul(line, &at, 10), outer = strtoul(at, &at, 10);

		if (geteuid() - inner < strtoul(at, NULL, 10))
			uid = (uid_t)(outer + geteuid() - inner);
	}
	if (map)
		fclose(map);
	return uid;
}

struct daemon_name daemon_name(const struct tag *tag, uint32_t node)
{
	struct daemon_name name;

	snprintf(name.text, sizeof(name.text), PREFIX "%u-%s-%u", outer_uid(), tag->text, node);
	return name;
}

bool daemon_name_parse(const char *name, struct daemon_id *id)
{
	unsigned long node;
	char *end;

	if (strncmp(name, PREFIX, strlen(PREFIX)) != 0)
		return false;
	id->uid = (uid_t)strtoul(name + strlen(PREFIX), &end, 10);
	if (*end != '-' || !tag_parse(end + 1, &id->tag) || end[1 + TAG_LEN] != '-')
		return false;
	node = strtoul(end + 2 + TAG_LEN, &end, 10);
	id->node = (uint32_t)node;
	return !*end && node < JOB_MAX_NODES;
}

static int open_socket(const char *name, bool listening)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t name_len = strnlen(name, sizeof(address.sun_path) - 1);
	socklen_t len = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + name_len);
	int err, fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	if (fd < 0)
		return -errno;
	memcpy(address.sun_path + 1, name, name_len);
	/* Anyone can fill a daemon's queue for a moment, which must not make it look dead. */
	setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &(struct timeval){ .tv_sec = 1 }, sizeof(struct timeval));
	if (listening)
		err = bind(fd, (struct sockaddr *)&address, len) != 0 || listen(fd, SOMAXCONN) != 0 ? -errno : 0;
	else
		err = TEMP_FAILURE_RETRY(connect(fd, (struct sockaddr *)&address, len)) != 0 ? -errno : socket_peer(fd);
	if (err >= 0 && fcntl(fd, F_SETFL, O_NONBLOCK) != 0)
		err = -errno;
	if (err >= 0)
		return fd;
	close(fd);
	return err;
}

int socket_listen(const char *name)
{
	return open_socket(name, true);
}

int socket_connect(const char *name)
{
	return open_socket(name, false);
}

pid_t socket_peer(int fd)
{
	struct ucred peer;
	socklen_t len = sizeof(peer);

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) != 0 || peer.uid != geteuid())
		return -EPERM;
	return peer.pid;
}

bool daemon_lives(const char *name)
{
	int fd = socket_connect(name);
	bool lives;
	char byte;

	if (fd < 0)
		return fd == -EAGAIN;
	/* Even a request without a command is answered. */
	lives = send(fd, "{}\n", 3, MSG_NOSIGNAL) == 3 &&
		(wait_ready(fd, POLLIN, awake_ns() + 2 * NS_PER_S) != 0 || read(fd, &byte, 1) == 1);
	close(fd);
	return lives;
}

void daemons_here(void (*fn)(const struct daemon_id *id))
{
	FILE *table = fopen("/proc/net/unix", "re");
	struct daemon_id id;
	char line[512];

	if (!table)
		return;
	while (fgets(line, sizeof(line), table)) {
		const char *name = strstr(line, " @" PREFIX);

		line[strcspn(line, "\n")] = '\0';
		/* Every connection is listed under the same name; only the listener has this flag. */
		if (name && strstr(line, " 00010000 ") && daemon_name_parse(name + 2, &id) && id.uid == outer_uid())
			fn(&id);
	}
	fclose(table);
}
