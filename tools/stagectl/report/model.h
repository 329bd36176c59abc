/*
 * The report is one JSON object, which docs/reference/report.md describes. --json prints it, and the text and the page
 * are made from it alone, so the three cannot disagree.
 */
#ifndef STAGEFS_STAGECTL_REPORT_MODEL_H
#define STAGEFS_STAGECTL_REPORT_MODEL_H

#include "fs/base/util.h"
#include "fs/control/json.h"

/* `rows` has a row for each node, in any order, which the report shares and adds to. `reply` is the daemon's. */
json_t *report_build(json_t *rows, const json_t *reply);
/* advice.c: adds "advice" and "unseen" to a report that has all else. */
void report_advise(json_t *report);

void report_print_text(FILE *stream, const json_t *report);
void report_print_page(FILE *stream, const json_t *report);

/* The member at a path such as "io.write.daemon.bytes": NULL, or 0, if there is none. */
json_t *member_at(const json_t *object, const char *path);
uint64_t count_at(const json_t *object, const char *path);

bool node_is_up(const json_t *node);
/* A new timeline with steps of `step_ns`, which is the old step times a power of two. */
json_t *timeline_fold(const json_t *timeline, int64_t step_ns);

/* A json_bytes() string for people to read: valid UTF-8 that steers nothing. The caller frees it. */
char *text_shown(const json_t *string);
/* Prints `text` after `head`, and what does not fit on that line below, as far in. */
void print_wrapped(FILE *stream, const char *head, const char *text);
/* Rounded to the nearest, but 0 and 100 only if exact. */
unsigned int percent(uint64_t part, uint64_t whole);

struct time_text {
	char text[32];
};

/* "12 us", "3.4 s", "2.0 h". Use it in place, as size_text(). */
struct time_text time_text(uint64_t ns);

#endif
