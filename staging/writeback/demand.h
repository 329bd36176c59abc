/* What a round (round.h) means for those who wait: `flush` and `down`. Nothing here waits. */
#ifndef STAGEFS_STAGING_WRITEBACK_DEMAND_H
#define STAGEFS_STAGING_WRITEBACK_DEMAND_H

#include "fs/base/list.h"
#include "fs/base/table.h"
#include "staging/writeback/news.h"
#include "staging/writeback/scope.h"

struct round;

/* Once all else is done, a demand may have the backing directory audited. */
enum audit_state {
	AUDIT_NONE,
	AUDIT_WANTED,
	AUDIT_DUE,
};

/* A call to have the backing directory current. Zeroed, but for what the caller fills in. */
struct demand {
	struct scope scope;
	bool final; /* the job ends: a file that is still open has failed */
	bool tidy;  /* and its stores will go: what is hidden is no longer needed */
	enum audit_state audit;

	/* Results */
	bool ended;
	bool hung; /* it was given up, since the backing directory does not answer */
	struct lines failures, warnings;

	/* The keeper's */
	struct list link;
	bool joined, tried_express;
	unsigned int attempts, idle_attempts, vain_retries;
	uint64_t nr_recovered;
	struct table owed;
	struct list debts;
};

void round_list_errors(struct round *round, struct lines *errors);
/* The files that change too often to be written back, and those that are open. */
void round_list_delays(struct round *round, struct lines *busy, struct lines *open);
/*
 * After a round that began after the demand was made: returns whether it is met, or has failed. With `owes_all` it
 * also waits for changes that earlier rounds did not have.
 */
bool demand_judge(struct demand *demand, struct round *round, const struct lines *errors, bool owes_all);
void demand_clear(struct demand *demand);

#endif
