/* Showing a transfer to the user. */
#ifndef STAGEFS_STAGECTL_TRANSFER_WATCH_H
#define STAGEFS_STAGECTL_TRANSFER_WATCH_H

#include "fs/control/client.h"

struct watcher {
	bool progress, json, dry_run;
	bool named; /* the summary starts with the ID */
	/* The rest is the watcher's own. */
	int64_t id;
	json_t *latest, *errors, *warnings, *plan;
	size_t notes_shown, notes_to_skip;
	bool bar_shown;
	int64_t next_line_ns, line_gap_ns;
};

/* A job_event_fn, whose argument is the watcher. */
void watcher_event(void *arg, json_t *event);
/* Takes the progress bar off the terminal. */
void watcher_clear_bar(struct watcher *watcher);
/* Prints the summary, unless `results` is given: then appends the JSON to that. Returns the exit status. */
int watcher_finish(struct watcher *watcher, json_t *results);

#endif
