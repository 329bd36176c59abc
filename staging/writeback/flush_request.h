/* The requests of `flush` and `down`, and whether a pass (pass.h) has met them. Nothing here waits. */
#ifndef STAGEFS_STAGING_WRITEBACK_FLUSH_REQUEST_H
#define STAGEFS_STAGING_WRITEBACK_FLUSH_REQUEST_H

#include "fs/base/list.h"
#include "fs/base/table.h"
#include "staging/writeback/report.h"
#include "staging/writeback/scope.h"

struct flush_pass;

/* Once all else is done, a flush request may have the backing directory audited. */
enum audit_state {
	AUDIT_NONE,
	AUDIT_WANTED,
	AUDIT_DUE,
};

/* A call to have the backing directory current. Zeroed, but for what the caller fills in. */
struct flush_request {
	struct scope scope;
	bool final; /* the job ends: a file that is still open has failed */
	bool tidy;  /* and its stores will go: what is hidden is no longer needed */
	enum audit_state audit;

	/* Results */
	bool ended;
	bool hung; /* it was given up, since the backing directory does not answer */
	struct message_list failures, warnings;

	/* The flusher's */
	struct list link;
	bool joined, tried_express;
	unsigned int attempts, idle_attempts, vain_retries;
	uint64_t nr_recovered;
	struct table awaited;
	struct list awaited_list;
};

void pass_list_errors(struct flush_pass *pass, struct message_list *errors);
/* The files that change too often to be written back, and those that are open. */
void pass_list_delays(struct flush_pass *pass, struct message_list *busy, struct message_list *open);
/*
 * After a pass that began after the flush request was made: returns whether it is met, or has failed. With `awaits_all`
 * it also waits for changes that earlier passes did not have.
 */
bool flush_request_review(struct flush_request *request, struct flush_pass *pass, const struct message_list *errors,
			  bool awaits_all);
void flush_request_clear(struct flush_request *request);

#endif
