/*
 * Which uses of the mount are worth a look at the backing directory. Each thing gets at most one in a period. Beyond
 * that, looks are rationed, so that a job which reads a million files does not ask about each. Rations go by the kind
 * of use, by directory, and by whether the thing was used before, so such a job's control file still gets its own.
 */
#ifndef STAGEFS_STAGING_WRITEBACK_WATCH_BUDGET_H
#define STAGEFS_STAGING_WRITEBACK_WATCH_BUDGET_H

#include "fs/base/table.h"
#include "fs/loop/loop.h"
#include "fs/proto/backing.h"

#define WATCH_GROUPS 17 /* of directories; the root is one by itself */

struct ration {
	int64_t spent_until_ns;
	uint32_t nr_things;
};

/* Something that was used lately. It stays while it has users. */
struct watched {
	struct table_link by_key;
	struct list by_age;
	struct ration *rations; /* for a first use, and for a later one */
	int64_t due_ns, refused_ns;
	bool is_repeated;
	/* The caller's */
	unsigned int nr_users;
	bool is_shared;	  /* another node has asked this one to pass a look on */
	int64_t began_ns; /* of the look that is under way; or 0 */
	int64_t listed_ns;
	struct waitq ended;
};

/* Zeroed, it is ready for use. */
struct watch_budget {
	struct table things;
	struct list by_age[2]; /* those used once, and again */
	size_t counts[2];
	bool is_one_of_many; /* each node has such a budget */
	struct ration rations[NR_USES][WATCH_GROUPS][2];
};

/* Tests may set it, and with a negative one nothing is looked at again. */
int64_t watch_period_ns(void);

enum verdict {
	LOOK_NOT,
	LOOK_LATER, /* the caller need not wait for it: the directory has many things in use */
	LOOK_NOW,
};

/* NULL if it is not known. Borrowed until the next call. */
struct watched *watch_budget_find(const struct watch_budget *budget, const struct backing_use *use);
/* Notes the use, and takes the look from its ration. `*thing` is borrowed likewise. */
enum verdict watch_budget_ask(struct watch_budget *budget, const struct backing_use *use, struct watched **thing);
/* It has been looked at for another reason. */
void watch_budget_note(struct watch_budget *budget, const struct backing_use *use);

#endif
