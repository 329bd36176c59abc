/*
 * A way to a stagefsd that was started by a launcher without {host}. Such a launcher may pass on neither standard input
 * nor the environment, and others can read its command line; but what its processes print comes back to us alone.
 *
 * So our public key goes on the command line. Each process listens on a port, and prints that and its own public key.
 * The two keys give a ticket. Whoever holds it connects, names what the process is to be, and has its standard input
 * and output from then on, encrypted. Everything here blocks.
 */
#ifndef STAGEFS_CONTROL_TUNNEL_H
#define STAGEFS_CONTROL_TUNNEL_H

#include <sodium.h>

#include "fs/cluster/launcher.h"
#include "fs/control/json.h"

struct tunnel_keys {
	uint8_t public_key[crypto_kx_PUBLICKEYBYTES], secret_key[crypto_kx_SECRETKEYBYTES];
};

/* Makes keys, and returns stagefsd's argument, which the caller frees. With `local` it listens on loopback only. */
char *tunnel_invite(struct tunnel_keys *keys, int64_t wait_ns, bool local);
/* From what a process has printed; NULL if that is not valid. A ticket is a secret. */
json_t *tunnel_ticket(const struct tunnel_keys *keys, const json_t *arrival);

/* Joins our standard input and output to the process, until it closes its end. Returns an exit status. */
int tunnel_run(const json_t *ticket, const char *argument);
/* The same in a child, which then looks like a launcher with {host}. */
int tunnel_start(const json_t *ticket, const char *argument, struct child *child);
/* Tells the processes of an array of tickets that they are not needed. A child does it, which nobody waits for. */
void tunnel_dismiss(const json_t *tickets);

/*
 * stagefsd's side, given what follows ARGUMENT_MEET. Returns the argument to go on with, which lasts, once standard
 * input and output lead to the caller; "" if it is dismissed; or NULL, after saying why.
 */
const char *tunnel_accept(const char *invitation);

#endif
