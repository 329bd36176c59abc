/*
 * One run of `stagectl prefetch`, on the node that it was called on:
 *
 *   prefetch.c   answers stagectl, which sends the paths a few at a time
 *   names.c      turns paths into files
 *   window.c     keeps those in order, follows the reader, and says what to fetch next
 *   fetch.c      fetches it
 *
 * The files are laid end to end, so the reader and the window are positions, in bytes.
 */
#ifndef STAGEFS_STAGING_PREFETCH_PREFETCH_H
#define STAGEFS_STAGING_PREFETCH_PREFETCH_H

#include "fs/base/table.h"
#include "fs/client/open_file.h"
#include "fs/control/server.h"

#define NO_WINDOW UINT64_MAX
#define NR_EARLY 16384

struct list_item {
	struct list link, unread_link;
	struct listed_file *file;
	uint64_t start, bytes; /* its position, and the room that it takes */
	uint64_t next_chunk, nr_chunks;
	uint64_t handle_id; /* through which it was read; 0 until then */
	int64_t fetched_ns; /* when its turn came */
	unsigned int nr_fetching;
	bool sparse, failed;
	char name[]; /* as the user knows it */
};

struct prefetch {
	struct list link;
	uint64_t id;
	unsigned int refs;
	struct waitq changed;
	bool ordered; /* it follows a reader */
	uint64_t asked_window_bytes;
	int64_t patience_ns;
	size_t most_fetching;

	/* prefetch.c */
	bool listed_all, ended;
	unsigned int nr_calls;
	int64_t began_ns, called_ns;
	struct timer lapse;
	json_t *notes; /* events that stagectl has not been sent yet */

	/* window.c */
	struct list items;
	struct table files;
	struct list_item *next; /* the first that has more to fetch */
	size_t nr_waiting;	/* from there on */
	uint64_t room_bytes, window_bytes, end, reader;
	uint64_t stray; /* a position beyond the window at which a file was read, or 0 */
	int64_t stray_ns, reader_ns, moved_ns;
	uint64_t *early; /* by hash: inodes that were read before they were listed */

	/* fetch.c */
	size_t nr_fetching, width;
	uint64_t unfit_bytes;
};

/* Chunks first to end - 1 of a file. */
struct fetch_task {
	struct prefetch *prefetch;
	struct list_item *item;
	uint64_t ino, first, end;
};

/* prefetch.c */

void prefetch_init(void);
void prefetch_end_all(void);
void prefetch_put(struct prefetch *prefetch);
/* Whether stagectl is still there, and running. */
bool prefetch_is_wanted(const struct prefetch *prefetch);
/* `kind` is "failure" or "warning". */
void prefetch_note(struct prefetch *prefetch, const char *kind, const char *name, const char *cause);
/* Waits until another file may be listed. Fails, in words, if the run is over. */
int prefetch_await_place(struct prefetch *prefetch, struct control_call *call);

/* names.c: `paths` has objects with a "path" from the job's root, and its "name". Waits. */
int names_add(struct prefetch *prefetch, struct control_call *call, const json_t *paths);

/* window.c: nothing here waits. */

void window_add(struct prefetch *prefetch, const struct attr *attr, const char *name);
/* Sizes the window for a node on which `nr_sharing` runs follow a reader. */
void window_update(struct prefetch *prefetch, size_t nr_sharing);
void window_note_read(struct prefetch *prefetch, const struct handle *handle, uint64_t offset);
bool window_take(struct prefetch *prefetch, struct fetch_task *fetch);
/* Nothing that was last used before this time is still waiting for the reader. */
int64_t window_oldest_ns(const struct prefetch *prefetch);
/* How many of the file's first chunks the reader has left behind. */
uint64_t window_passed_chunks(const struct prefetch *prefetch, const struct list_item *item);
void window_free(struct prefetch *prefetch);

/* fetch.c: starts whatever the window allows, and does not wait. */
void fetch_more(struct prefetch *prefetch);

#endif
