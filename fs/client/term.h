/* The time until which each home has extended this node's leases: see fs/meta/coherence/term.h. */
#ifndef STAGEFS_CLIENT_TERM_H
#define STAGEFS_CLIENT_TERM_H

#include "fs/proto/messages.h"

/* Neither waits. */
struct term_user {
	void (*exclude)(struct lease_key key);
	uint64_t (*next_serial)(void); /* higher than that of any lease asked for so far */
};

void terms_start(struct term_user user);

/* Until when a lease lasts that was asked for at `serial`, unless it has been excluded. Does not wait. */
int64_t term_covers_until_ns(uint32_t home, uint64_t serial);
/* Whether many other nodes had terms with that home when this one last asked. Does not wait. */
bool term_is_crowded(uint32_t home);
/* Asks for a new term if a lease that ends at `until_ns` is near its end. Waits only if it has ended. */
void term_extend(uint32_t home, int64_t until_ns);

#endif
