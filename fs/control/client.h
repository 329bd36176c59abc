/*
 * stagectl's side of the control socket: finding a job, and asking it. Plain blocking code, for one thread.
 *
 * The daemon that answers is the one behind the mount that was named, if it can be reached; else any of the job's. It
 * may be on another host, so paths outside the mount are sent in their absolute form.
 */
#ifndef STAGEFS_CONTROL_CLIENT_H
#define STAGEFS_CONTROL_CLIENT_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* A job of this user's. The same job is always the same pointer, which lasts until the process ends. */
struct job_handle;

/* Where a path leads. */
struct resolved_path {
	struct job_handle *job; /* NULL if it is in no mount */
	char *path;		/* absolute, with links followed, the last too, and no "." or ".."; it need not exist */
	char *inside;		/* from the job's root: "/" or "/a/b"; NULL if it is in no mount */
};

/* Fails only for a path that cannot be followed (empty, a loop of links), or that is in another user's mount. */
int resolve_path(const char *typed, struct resolved_path *resolved, struct reason *why);
/* The same for a path that must be a job's. One in the directory of a job that runs in place means its cache. */
int resolve_in_job(const char *typed, struct resolved_path *resolved, struct reason *why);
/* For a path in no mount: gives it the job whose mount it would be in, had that answered. Returns whether it did. */
bool resolve_in_unreachable(struct resolved_path *resolved);
void resolved_free(struct resolved_path *resolved);

/* The job with a mount at or above `mount`; or, given NULL, the user's only job. */
int job_find(const char *mount, struct job_handle **found, struct reason *why);

/* `event` is borrowed. */
typedef void job_event_fn(void *arg, json_t *event);

/*
 * Sends a command, and waits for its reply, which the caller then owns; `reply` may be NULL. Takes over the reference
 * to `args`, which may be NULL. Returns 0, or -errno with the words for the user in `why`: the handler's, or -EHOSTDOWN
 * if no daemon answers, or if it dies or falls silent meanwhile. A signal handler that returns does not end the wait.
 */
int job_request(struct job_handle *handle, const char *name, json_t *args, json_t **reply, struct reason *why);
/* The same, and calls `on_event` for each control_event() of the handler's. */
int job_stream(struct job_handle *handle, const char *name, json_t *args, job_event_fn *on_event, void *arg,
	       json_t **reply, struct reason *why);

#endif
