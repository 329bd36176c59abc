/* The leases that a holder's next term leaves out, as the node that extends them keeps them. Nothing here waits. */
#ifndef STAGEFS_PROTO_EXCLUSIONS_H
#define STAGEFS_PROTO_EXCLUSIONS_H

#include "fs/proto/protocol.h"

/* Those that the holder is not known to have heard of. They are numbered from `first` on. */
struct exclusions {
	struct lease_key *keys;
	size_t count;
	uint64_t first;
	bool must_restart;
};

void exclusions_add(struct exclusions *exclusions, struct lease_key key);
/* Leaves out every lease so far. */
void exclusions_give_up(struct exclusions *exclusions);
/* Gives up if `heard` is not of this numbering, as after a lost reply or a restart. */
void exclusions_forget_heard(struct exclusions *exclusions, uint64_t heard);
/* Writes the reply to a request for a term: a struct extend_rep and its payload. */
void exclusions_tell(struct exclusions *exclusions, struct rpc *call);

#endif
