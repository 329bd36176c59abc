/* Messages, conflicts and progress, which the flusher reports to the user. Nothing here waits. */
#ifndef STAGEFS_STAGING_WRITEBACK_REPORT_H
#define STAGEFS_STAGING_WRITEBACK_REPORT_H

#include "fs/base/util.h"
#include "fs/control/json.h"

#define REPORT_MOST_LINES 20

/* Lines for the user, of which only the first few are kept. Zeroed, there are none. */
struct message_list {
	json_t *kept;
	size_t count;
};

void messages_add(struct message_list *lines, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Appends them, and a line that counts the rest. */
void messages_copy(const struct message_list *lines, json_t *array);
void messages_add_all(struct message_list *to, const struct message_list *from);
void messages_clear(struct message_list *lines);

const char *report_strerror(int err);

/* Within a change of the database, which keeps it for the rest of the job. */
void report_conflict(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Appends the latest to the array. Returns how many there were in all. */
uint64_t report_conflicts(json_t *array);

/* What the backing directory turned out unable to keep: LOST_ bits. */
void report_lost(uint32_t lost);
void report_losses(json_t *array);

/* The backing directory has answered. */
void report_progress(void);
int64_t report_progress_ns(void);

#endif
