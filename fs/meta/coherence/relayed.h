/*
 * Home's side of fs/client/relay.h. It answers a relay's question as it would any node's, but with leases for the relay
 * and all below it, and names those leases. An answer of which any part has no lease is withheld.
 */
#ifndef STAGEFS_META_COHERENCE_RELAYED_H
#define STAGEFS_META_COHERENCE_RELAYED_H

void relayed_serve(void);

#endif
