/* The checks of `stagectl doctor`. Each adds what it finds to one list, and leaves the machine as it was. */
#ifndef STAGEFS_STAGECTL_DOCTOR_DOCTOR_H
#define STAGEFS_STAGECTL_DOCTOR_DOCTOR_H

#include "fs/base/util.h"
#include "fs/control/json.h"

enum verdict {
	VERDICT_OK,
	VERDICT_NOTE,	 /* something optional is missing */
	VERDICT_WARNING, /* a job would run, but badly */
	VERDICT_FAILED,	 /* no job would start */
};

/* `advice` may be NULL. Returns the finding, borrowed, for more members. */
json_t *finding(const char *check, enum verdict verdict, const char *advice, const char *format, ...)
	__attribute__((format(printf, 4, 5)));

/*
 * probe.c: has stagefsd make a trial; `first` and `second` may be NULL. Returns a new object, whose "error" is 0 or an
 * errno, and whose "said" is what the trial printed, or how it ended.
 */
json_t *probe(const char *what, const char *first, const char *second);

/* kernel.c. `store` is NULL if no candidate is usable. check_fuse() returns whether mounts are worth trying. */
bool check_fuse(const char *store, bool point_given);
void check_io_uring(void);
void check_fabric(void);
void check_limits(void);

/* places.c. These two return the first that is usable, which the caller frees; or NULL. */
char *check_store(const char *typed, const char *origin);
char *check_default_stores(void);
void check_mount_point(const char *typed, bool try_it, const char *store);
/* Mounts for an instant on a new directory in `parent`. Returns as probe(); NULL if no directory can be made. */
json_t *try_mount(const char *parent, const char *store);

#endif
