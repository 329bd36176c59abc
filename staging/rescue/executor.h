/* Who reads the stores: this process, or a stagefsd on each host, which exchanges files through the work directory. */
#ifndef STAGEFS_STAGING_RESCUE_EXECUTOR_H
#define STAGEFS_STAGING_RESCUE_EXECUTOR_H

#include "staging/rescue/catalog.h"
#include "staging/rescue/copy.h"
#include "staging/rescue/rescue.h"
#include "staging/rescue/target.h"

struct executor {
	/* Returns an array with each host's answer from stores_open(), or with "trouble" if there is none. */
	json_t *(*open)(const struct rescue_request *request, json_t *order);
	/* Returns an array with each store's result from stores_scan(), or with "trouble" if there is none. */
	json_t *(*read)(struct catalog *catalog, const struct target *target);
	/* As copy_slices(). `slices` has an element for each host. */
	void (*copy)(const struct target *target, struct rows *slices);
	void (*close)(void);
};

extern const struct executor local_executor, remote_executor;

#endif
