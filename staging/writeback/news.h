/* What the keeper has to tell the user. Nothing here waits. */
#ifndef STAGEFS_STAGING_WRITEBACK_NEWS_H
#define STAGEFS_STAGING_WRITEBACK_NEWS_H

#include "fs/base/util.h"
#include "fs/control/json.h"

#define NEWS_MOST_LINES 20

/* Lines for the user, of which only the first few are kept. Zeroed, there are none. */
struct lines {
	json_t *kept;
	size_t count;
};

void lines_add(struct lines *lines, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Appends them, and a line that counts the rest. */
void lines_copy(const struct lines *lines, json_t *array);
void lines_add_all(struct lines *to, const struct lines *from);
void lines_clear(struct lines *lines);

const char *news_cause(int err);

/* Within a change of the database, which keeps it for the rest of the job. */
void news_conflict(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Appends the latest to the array. Returns how many there were in all. */
uint64_t news_conflicts(json_t *array);

/* What the backing directory turned out unable to keep: LOST_ bits. */
void news_lost(uint32_t lost);
void news_losses(json_t *array);

/* The backing directory has answered. */
void news_progress(void);
int64_t news_progress_ns(void);

#endif
