/* On the wire, each way: a header of libsodium's secret stream, and then frames of a length and a sealed message. */
#include "fs/control/tunnel.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "fs/base/clock.h"
#include "fs/cluster/address.h"
#include "fs/control/lines.h"
#include "fs/control/startup.h"

#define FRAME_BYTES 32768
#define SEAL_BYTES crypto_secretstream_xchacha20poly1305_ABYTES
#define HEADER_BYTES crypto_secretstream_xchacha20poly1305_HEADERBYTES
#define KEY_BYTES crypto_kx_SESSIONKEYBYTES
#define KEY_CHARS (2 * (size_t)crypto_kx_PUBLICKEYBYTES)
/* What one address gets. */
#define TRY_NS (3 * NS_PER_S)
/* srun may mix lines of more than 1024 bytes with other tasks'. */
#define MAX_ADDRESSES 6
/* Callers that have not proved the ticket yet, and the most that they may say until then. */
#define MAX_STRANGERS 256
#define OPENING_BYTES 1024

struct tunnel_stream {
	int fd;
	uint8_t in_key[KEY_BYTES], out_key[KEY_BYTES];
	crypto_secretstream_xchacha20poly1305_state in, out;
};

static int read_exactly(int fd, void *data, size_t len, int64_t deadline_ns)
{
	for (size_t done = 0; done < len;) {
		int err = wait_ready(fd, POLLIN, deadline_ns);
		ssize_t got = err ? 0 : read(fd, (char *)data + done, len - done);

		if (err || got == 0)
			return err ? err : -ECONNRESET;
		if (got < 0 && errno != EAGAIN && errno != EINTR)
			return -errno;
		done += (size_t)MAX(got, 0);
	}
	return 0;
}

static int send_frame(struct tunnel_stream *stream, const char *data, size_t len)
{
	uint32_t head = htonl((uint32_t)len);
	uint8_t frame[sizeof(head) + FRAME_BYTES + SEAL_BYTES];

	memcpy(frame, &head, sizeof(head));
	crypto_secretstream_xchacha20poly1305_push(&stream->out, frame + sizeof(head), NULL, (const uint8_t *)data, len,
						   NULL, 0, 0);
	return write_all(stream->fd, (char *)frame, sizeof(head) + len + SEAL_BYTES, INT64_MAX);
}

/* Returns the length, or -errno. `data` has room for FRAME_BYTES. */
static ssize_t receive_frame(struct tunnel_stream *stream, char *data, int64_t deadline_ns)
{
	uint8_t sealed[FRAME_BYTES + SEAL_BYTES];
	uint32_t head = 0;
	int err = read_exactly(stream->fd, &head, sizeof(head), deadline_ns);
	size_t len = ntohl(head);

	if (!err)
		err = len > FRAME_BYTES ? -EPROTO : read_exactly(stream->fd, sealed, len + SEAL_BYTES, deadline_ns);
	if (!err && crypto_secretstream_xchacha20poly1305_pull(&stream->in, (uint8_t *)data, NULL, NULL, sealed,
							       len + SEAL_BYTES, NULL, 0) != 0)
		err = -EPROTO;
	return err ? err : (ssize_t)len;
}

/* Both ends say a word, which proves that they have the keys. `heard` has room for FRAME_BYTES and a NUL. */
static int shake_hands(struct tunnel_stream *stream, const char *word, char *heard)
{
	int64_t deadline_ns = awake_ns() + TRY_NS;
	uint8_t header[HEADER_BYTES];
	ssize_t len;
	int err;

	setsockopt(stream->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
	crypto_secretstream_xchacha20poly1305_init_push(&stream->out, header, stream->out_key);
	err = write_all(stream->fd, (char *)header, sizeof(header), deadline_ns);
	if (!err)
		err = send_frame(stream, word, strlen(word));
	if (!err)
		err = read_exactly(stream->fd, header, sizeof(header), deadline_ns);
	if (err)
		return err;
	crypto_secretstream_xchacha20poly1305_init_pull(&stream->in, header, stream->in_key);
	len = receive_frame(stream, heard, deadline_ns);
	heard[MAX(len, 0)] = '\0';
	return (int)MIN(len, 0);
}

/* Passes each end's close on to the other, and returns when the daemon's output has ended. */
static void carry(struct tunnel_stream *stream, int from_fd, int to_fd, bool daemon_is_here)
{
	struct pollfd ends[] = { { from_fd, POLLIN, 0 }, { stream->fd, POLLIN, 0 } };
	char data[FRAME_BYTES];
	ssize_t len;

	while (ends[!daemon_is_here].fd >= 0) {
		if (poll(ends, ARRAY_SIZE(ends), -1) <= 0)
			continue;
		if (ends[0].revents &&
		    ((len = read(from_fd, data, sizeof(data))) <= 0 || send_frame(stream, data, (size_t)len) != 0)) {
			shutdown(stream->fd, SHUT_WR);
			ends[0].fd = -1;
		}
		if (ends[1].revents && ((len = receive_frame(stream, data, INT64_MAX)) < 0 ||
					write_all(to_fd, data, (size_t)len, INT64_MAX) != 0)) {
			close(to_fd);
			ends[1].fd = -1;
		}
	}
}

/* The caller's side */

char *tunnel_invite(struct tunnel_keys *keys, int64_t wait_ns, bool local)
{
	char hex[KEY_CHARS + 1];

	crypto_kx_keypair(keys->public_key, keys->secret_key);
	return xasprintf(ARGUMENT_MEET "%s-%lld%s",
			 sodium_bin2hex(hex, sizeof(hex), keys->public_key, sizeof(keys->public_key)),
			 (long long)(wait_ns / NS_PER_S), local ? "-local" : "");
}

json_t *tunnel_ticket(const struct tunnel_keys *keys, const json_t *arrival)
{
	uint8_t theirs[crypto_kx_PUBLICKEYBYTES], in[KEY_BYTES], out[KEY_BYTES];

	if (!json_get_hex(arrival, "key", theirs, sizeof(theirs)) ||
	    crypto_kx_client_session_keys(in, out, keys->public_key, keys->secret_key, theirs) != 0)
		return NULL;
	return json_pack("{s:O?, s:I, s:o, s:o}", "addresses", json_object_get(arrival, "addresses"), "port",
			 (json_int_t)json_get_int(arrival, "port"), "in", json_hex(in, sizeof(in)), "out",
			 json_hex(out, sizeof(out)));
}

static int dial(struct tunnel_stream *stream, const struct address *address, uint16_t port, const char *argument)
{
	struct sockaddr_storage peer;
	socklen_t len = address_to_socket(address, port, &peer);
	char heard[FRAME_BYTES + 1];
	int err;

	stream->fd = socket(address->family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (stream->fd < 0)
		return -errno;
	/* A connection that is not yet made takes no data, and one that has failed says why. */
	err = connect(stream->fd, (struct sockaddr *)&peer, len) == 0 || errno == EINPROGRESS ? 0 : -errno;
	if (!err)
		err = shake_hands(stream, argument, heard);
	if (err)
		close_once(&stream->fd);
	return err;
}

static int dial_any(struct tunnel_stream *stream, const json_t *ticket, const char *argument)
{
	const json_t *texts = json_object_get(ticket, "addresses"), *text;
	int port = (int)json_get_int(ticket, "port"), err = -EHOSTUNREACH;
	struct address_list ours;
	struct address address;
	struct reason why;
	size_t i;

	addresses_here(NULL, "", &ours, &why);
	for (enum nearness nearness = 0; err && nearness < NR_NEARNESSES; nearness++)
		json_array_foreach(texts, i, text) {
			const char *words = json_string_value(text);

			if (!err || !words || address_parse(words, &address) != 0 ||
			    address_nearness(&ours, &address) != nearness)
				continue;
			err = dial(stream, &address, (uint16_t)port, argument);
			if (err)
				dprintf(STDERR_FILENO, "cannot reach %.*s, port %d: %s\n", (int)strcspn(words, "/"),
					words, port, strerror(-err));
		}
	free(ours.items);
	return err;
}

int tunnel_run(const json_t *ticket, const char *argument)
{
	struct tunnel_stream stream;

	signal(SIGPIPE, SIG_IGN);
	if (!json_get_hex(ticket, "in", stream.in_key, KEY_BYTES) ||
	    !json_get_hex(ticket, "out", stream.out_key, KEY_BYTES) || dial_any(&stream, ticket, argument) != 0)
		return 1;
	if (*argument)
		carry(&stream, STDIN_FILENO, STDOUT_FILENO, false);
	close(stream.fd);
	return 0;
}

int tunnel_start(const json_t *ticket, const char *argument, struct child *child)
{
	int err = child_fork(&(struct launch){ 0 }, child);

	if (!err && !child->pid)
		_exit(tunnel_run(ticket, argument));
	return err;
}

void tunnel_dismiss(const json_t *tickets)
{
	if (fork() != 0)
		return;
	close_inherited();
	for (int fd = 0; fd < 3; fd++)
		dup2(open("/dev/null", O_RDWR | O_CLOEXEC), fd);
	for (size_t i = 0; i < json_array_size(tickets); i++)
		tunnel_run(json_array_get(tickets, i), "");
	_exit(0);
}

/* stagefsd's side */

static int listen_on(const char *text, uint16_t *port)
{
	struct sockaddr_storage own;
	struct address address;
	socklen_t len;
	int err, fd;

	address_parse(text, &address);
	len = address_to_socket(&address, 0, &own);
	fd = socket(address.family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
	if (fd < 0)
		return -errno;
	if (address.family == AF_INET6)
		setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){ 0 }, sizeof(int));
	if (bind(fd, (struct sockaddr *)&own, len) == 0 && listen(fd, SOMAXCONN) == 0 &&
	    getsockname(fd, (struct sockaddr *)&own, &len) == 0) {
		*port = address_port(&own);
		return fd;
	}
	err = -errno;
	close(fd);
	return err;
}

static json_int_t number_from(const char *const *variables)
{
	while (*variables && !getenv(*variables))
		variables++;
	return *variables ? strtoll(getenv(*variables), NULL, 10)
			  : 0; /* NOLINT(clang-analyzer-core.NonNullParamChecker) */
}

/* Takes over `addresses`. */
static void announce(const struct tunnel_keys *keys, json_t *addresses, uint16_t port)
{
	static const char *const ranks[] = { "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "PBS_VNODENUM", NULL };
	static const char *const sizes[] = { "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", NULL };
	char host[HOST_NAME_MAX + 1] = "";

	gethostname(host, sizeof(host) - 1);
	answer_send(STDOUT_FILENO,
		    json_pack("{s:o, s:i, s:o, s:o, s:o, s:I, s:I}", "key",
			      json_hex(keys->public_key, sizeof(keys->public_key)), "port", (int)port, "addresses",
			      addresses, "host", json_bytes(host), "alias", json_bytes(getenv("SLURMD_NODENAME")),
			      "rank", number_from(ranks), "size", number_from(sizes)));
}

static int listen_and_announce(const struct tunnel_keys *keys, bool local)
{
	struct address_list list = { 0 };
	struct reason why;
	json_t *addresses;
	uint16_t port = 0;
	int fd;

	if (!local)
		addresses_here(NULL, "", &list, &why);
	fd = listen_on(list.count ? "::" : LOOPBACK_ADDRESS, &port);
	if (fd < 0 && list.count)
		fd = listen_on("0.0.0.0", &port);
	if (fd >= 0) {
		addresses = list.count ? json_array() : json_pack("[s]", LOOPBACK_ADDRESS);
		for (size_t i = 0; i < MIN(list.count, MAX_ADDRESSES); i++)
			json_array_append_new(addresses, json_string(address_text(&list.items[i]).text));
		announce(keys, addresses, port);
	}
	free(list.items);
	return fd;
}

/* Returns 0 if the header and the first frame are there, so that reading them cannot block; -EAGAIN if they may come.
 */
static int peek_opening(int fd)
{
	uint8_t opening[OPENING_BYTES];
	ssize_t got = recv(fd, opening, sizeof(opening), MSG_PEEK);
	uint64_t needed = HEADER_BYTES + sizeof(uint32_t);
	uint32_t head;

	if (got >= (ssize_t)needed) {
		memcpy(&head, opening + HEADER_BYTES, sizeof(head));
		needed += (uint64_t)ntohl(head) + SEAL_BYTES;
	}
	if (got <= 0 || needed > sizeof(opening))
		return -EPROTO;
	/* So that poll() rests until the rest has come. */
	setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){ got < (ssize_t)needed ? (int)needed : 1 }, sizeof(int));
	return got < (ssize_t)needed ? -EAGAIN : 0;
}

/* Returns whether this is our caller, whose connection then is the stream's. */
static bool hear_stranger(struct pollfd *stranger, struct tunnel_stream *stream, char *heard)
{
	int err = stranger->revents ? peek_opening(stranger->fd) : -EAGAIN;

	if (err == -EAGAIN && !(stranger->revents & ~POLLIN))
		return false;
	stream->fd = stranger->fd;
	stranger->fd = -1;
	if (!err && shake_hands(stream, "", heard) == 0)
		return true;
	close_once(&stream->fd);
	return false;
}

/* Nobody is waited for, and each newcomer takes the place of the oldest. */
static int await_caller(int listen_fd, struct tunnel_stream *stream, char *heard, int64_t deadline_ns)
{
	/* With no events asked for, poll() tells only that nobody reads our output any more. */
	struct pollfd fds[2 + MAX_STRANGERS] = { { listen_fd, POLLIN, 0 }, { STDOUT_FILENO, 0, 0 } },
			      *strangers = fds + 2;
	struct rlimit files = { 0 };
	size_t room, next = 0;
	bool met = false;

	getrlimit(RLIMIT_NOFILE, &files);
	room = MIN(MAX_STRANGERS, files.rlim_cur / 4 + 1);
	for (size_t i = 0; i < room; i++)
		strangers[i] = (struct pollfd){ -1, POLLIN | POLLRDHUP, 0 };
	while (!met && awake_ns() < deadline_ns && !fds[1].revents) {
		if (poll(fds, 2 + room, poll_timeout_ms(deadline_ns)) <= 0)
			continue;
		for (size_t i = 0; i < room && !met; i++)
			met = hear_stranger(&strangers[i], stream, heard);
		if (fds[0].revents) {
			close_once(&strangers[next].fd);
			strangers[next].fd = accept4(listen_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
			next = next + 1 < room ? next + 1 : 0;
		}
	}
	for (size_t i = 0; i < room; i++)
		close_once(&strangers[i].fd);
	return met ? 0 : -ETIMEDOUT;
}

static void carry_for_daemon(void *stream, int from_fd, int to_fd)
{
	carry(stream, from_fd, to_fd, true);
}

static int meet(const char *invitation, char *argument)
{
	uint8_t theirs[crypto_kx_PUBLICKEYBYTES];
	struct tunnel_keys keys;
	struct tunnel_stream stream;
	int err, fd;
	long seconds;
	char *rest;

	if (sodium_init() < 0 || strcspn(invitation, "-") != KEY_CHARS || !invitation[KEY_CHARS] ||
	    sodium_hex2bin(theirs, sizeof(theirs), invitation, KEY_CHARS, NULL, NULL, NULL) != 0)
		return -EINVAL;
	seconds = strtol(invitation + KEY_CHARS + 1, &rest, 10);
	crypto_kx_keypair(keys.public_key, keys.secret_key);
	if (crypto_kx_server_session_keys(stream.in_key, stream.out_key, keys.public_key, keys.secret_key, theirs) != 0)
		return -EINVAL;
	fd = listen_and_announce(&keys, strcmp(rest, "-local") == 0);
	if (fd < 0)
		return fd;
	err = await_caller(fd, &stream, argument, awake_ns() + MIN(MAX(seconds, 0), INT_MAX) * NS_PER_S);
	close(fd);
	if (err || !*argument)
		return err;
	err = child_interpose(carry_for_daemon, &stream);
	close(stream.fd);
	return err;
}

const char *tunnel_accept(const char *invitation)
{
	static char argument[FRAME_BYTES + 1];
	int err;

	signal(SIGPIPE, SIG_IGN);
	err = meet(invitation, argument);
	if (err)
		fprintf(stderr, "stagefsd: cannot meet stagectl: %s\n", strerror(-err));
	return err ? NULL : argument;
}
