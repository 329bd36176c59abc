/* Each way: a line with the stream's header, after the public key in stagefsd's; and then a line for each message. */
#include "fs/control/sealed.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/lines.h"
#include "fs/control/startup.h"
#include "fs/control/tunnel.h"

#define MARK_SEALED "@sealed "
#define ENCODING sodium_base64_VARIANT_ORIGINAL
/* srun may cut a line of more than 1024 bytes. */
#define MESSAGE_BYTES 700
#define SEALED_BYTES (MESSAGE_BYTES + crypto_secretstream_xchacha20poly1305_ABYTES)
#define HEADER_BYTES crypto_secretstream_xchacha20poly1305_HEADERBYTES
#define KEY_CHARS (2 * (size_t)crypto_kx_PUBLICKEYBYTES)

struct sealed_pipe {
	int in_fd, out_fd; /* the launcher's pipes */
	struct lines lines;
	uint8_t in_key[crypto_kx_SESSIONKEYBYTES], out_key[crypto_kx_SESSIONKEYBYTES];
	crypto_secretstream_xchacha20poly1305_state in, out;
	bool has_header;
};

static int send_line(const struct sealed_pipe *channel, const uint8_t *bytes, size_t len)
{
	char text[sodium_base64_ENCODED_LEN(SEALED_BYTES, ENCODING)];
	char *line = xasprintf(MARK_SEALED "%s\n", sodium_bin2base64(text, sizeof(text), bytes, len, ENCODING));
	const int err = write_all(channel->out_fd, line, strlen(line), INT64_MAX);

	free(line);
	return err;
}

/* Returns the length, or -1 for a line that is not ours. `bytes` has room for SEALED_BYTES. */
static ssize_t decode_line(const char *line, uint8_t *bytes)
{
	const char *text = strstr(line, MARK_SEALED);
	size_t len = 0;

	if (!text)
		return -1;
	text += strlen(MARK_SEALED);
	return sodium_base642bin(bytes, SEALED_BYTES, text, strlen(text), "\r", &len, NULL, ENCODING) ? 0
												      : (ssize_t)len;
}

/* Each returns whether there may be more. The end of the input is an empty message. */

static bool send_next(struct sealed_pipe *channel, int from_fd)
{
	uint8_t plain[MESSAGE_BYTES], sealed[SEALED_BYTES];
	const ssize_t got = read(from_fd, plain, sizeof(plain));
	unsigned long long len;

	crypto_secretstream_xchacha20poly1305_push(&channel->out, sealed, &len, plain, (size_t)MAX(got, 0), NULL, 0, 0);
	return send_line(channel, sealed, (size_t)len) == 0 && got > 0;
}

static bool pass_on(struct sealed_pipe *channel, const uint8_t *sealed, size_t sealed_len, int to_fd)
{
	uint8_t plain[MESSAGE_BYTES];
	unsigned long long len;

	if (!channel->has_header && sealed_len == HEADER_BYTES) {
		channel->has_header = true;
		return crypto_secretstream_xchacha20poly1305_init_pull(&channel->in, sealed, channel->in_key) == 0;
	}
	if (channel->has_header &&
	    !crypto_secretstream_xchacha20poly1305_pull(&channel->in, plain, &len, NULL, sealed, sealed_len, NULL, 0))
		return len && write_all(to_fd, (char *)plain, (size_t)len, INT64_MAX) == 0;
	dprintf(STDERR_FILENO, "what the launcher passed on was changed on its way\n");
	return false;
}

static bool pass_on_lines(struct sealed_pipe *channel, int to_fd)
{
	uint8_t sealed[SEALED_BYTES];

	for (const char *line; (line = lines_take(&channel->lines));) {
		const ssize_t len = decode_line(line, sealed);

		if (len >= 0 && !pass_on(channel, sealed, (size_t)len, to_fd))
			return false;
	}
	return true;
}

/* Passes each end's close on to the other, and returns when the daemon's output has ended. */
static void carry(struct sealed_pipe *channel, int from_fd, int to_fd, bool daemon_is_here)
{
	struct pollfd ends[] = { { from_fd, POLLIN, 0 }, { channel->in_fd, POLLIN, 0 } };
	uint8_t header[HEADER_BYTES];

	crypto_secretstream_xchacha20poly1305_init_push(&channel->out, header, channel->out_key);
	if (send_line(channel, header, sizeof(header)) != 0 || !pass_on_lines(channel, to_fd))
		return;
	while (ends[!daemon_is_here].fd >= 0) {
		if (poll(ends, ARRAY_SIZE(ends), -1) <= 0)
			continue;
		if (ends[0].revents && !send_next(channel, from_fd)) {
			close(channel->out_fd);
			ends[0].fd = -1;
		}
		if (ends[1].revents &&
		    (lines_fill(&channel->lines, channel->in_fd) || !pass_on_lines(channel, to_fd))) {
			close(to_fd);
			ends[1].fd = -1;
		}
	}
}

/* The caller's side */

/* What comes before the key, such as a banner or a complaint, goes to standard error. */
static bool await_key(struct sealed_pipe *channel, const struct tunnel_keys *keys)
{
	uint8_t theirs[SEALED_BYTES];

	while (lines_fill(&channel->lines, channel->in_fd) == 0)
		for (const char *line; (line = lines_take(&channel->lines));) {
			if (decode_line(line, theirs) == crypto_kx_PUBLICKEYBYTES)
				return !crypto_kx_client_session_keys(channel->in_key, channel->out_key,
								      keys->public_key, keys->secret_key, theirs);
			dprintf(STDERR_FILENO, "%s\n", line);
		}
	dprintf(STDERR_FILENO, "%s", lines_rest(&channel->lines));
	return false;
}

static void carry_for_caller(void *keys, int from_fd, int to_fd)
{
	struct sealed_pipe channel = { .in_fd = from_fd, .out_fd = to_fd };

	if (await_key(&channel, keys))
		carry(&channel, STDIN_FILENO, STDOUT_FILENO, false);
}

static _Noreturn void become_launcher(struct launch launch)
{
	struct tunnel_keys keys;
	char hex[KEY_CHARS + 1];
	int err = sodium_init() < 0 ? -ENOSYS : 0;

	if (!err) {
		crypto_kx_keypair(keys.public_key, keys.secret_key);
		err = child_interpose(carry_for_caller, &keys);
	}
	if (err) {
		dprintf(STDERR_FILENO, "cannot encrypt the launcher's pipes: %s\n", strerror(-err));
		_exit(1);
	}
	sodium_bin2hex(hex, sizeof(hex), keys.public_key, sizeof(keys.public_key));
	launch.argument = xasprintf(ARGUMENT_SEALED "%s%s", hex, launch.argument);
	launcher_exec(&launch);
}

int sealed_start(const struct launch *launch, struct child *child)
{
	int err;

	if (!launcher_is_in_clear(launch->launcher))
		return launcher_start(launch, child);
	err = child_fork(launch, child);
	if (!err && !child->pid)
		become_launcher(*launch);
	return err;
}

/* stagefsd's side */

static void carry_for_daemon(void *channel, int from_fd, int to_fd)
{
	carry(channel, from_fd, to_fd, true);
}

static int meet(const char *invitation)
{
	struct sealed_pipe channel = { .in_fd = STDIN_FILENO, .out_fd = STDOUT_FILENO };
	uint8_t theirs[crypto_kx_PUBLICKEYBYTES];
	struct tunnel_keys keys;
	int err;

	if (sodium_init() < 0 || strlen(invitation) <= KEY_CHARS ||
	    sodium_hex2bin(theirs, sizeof(theirs), invitation, KEY_CHARS, NULL, NULL, NULL) != 0)
		return -EINVAL;
	crypto_kx_keypair(keys.public_key, keys.secret_key);
	if (crypto_kx_server_session_keys(channel.in_key, channel.out_key, keys.public_key, keys.secret_key, theirs))
		return -EINVAL;
	err = send_line(&channel, keys.public_key, sizeof(keys.public_key));
	return err ? err : child_interpose(carry_for_daemon, &channel);
}

const char *sealed_accept(const char *invitation)
{
	const int err = meet(invitation);

	if (err)
		fprintf(stderr, "stagefsd: cannot encrypt the launcher's pipes: %s\n", strerror(-err));
	return err ? NULL : invitation + KEY_CHARS;
}
