/* The client's side of sessions (fs/meta/coherence/session.h). */
#ifndef STAGEFS_CLIENT_SESSION_H
#define STAGEFS_CLIENT_SESSION_H

#include "fs/client/open_file.h"
#include "fs/net/rpc.h"

void sessions_serve(void);

/* A call to the file's home that changes what this node holds there. The caller notes the change before it waits. */
int session_call(struct open_file *file, uint32_t op, struct rpc *call);
int session_ask(struct open_file *file, uint32_t op, const void *req, void *rep);
/* The same for an open, a claim or a close, which goes through relays if `is_crowded`. `serial` is that field of the
 * request. */
int session_call_once(struct open_file *file, uint32_t op, struct rpc *call, uint64_t *serial, bool is_crowded);
/* For leased_open.h. The first does not restore the session, as that needs mutexes at home. The second does not wait.
 */
int session_report(struct open_file *file);
void session_doubt(struct open_file *file);
/* Whether home is sure not to have given this node's locks away. Does not wait. */
bool session_is_leased(struct open_file *file);
/* Returns 0 if home is sure to know what this node holds. Waits only if the lease has run out. */
int session_check(struct open_file *file);
/* For a file whose home is another node: how long that stays so, whatever happens. Does not wait. */
int64_t session_left_ns(const struct open_file *file);

#endif
