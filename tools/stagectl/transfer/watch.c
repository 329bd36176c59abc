/* Shows a transfer: failures and warnings as they come, progress, and at the end one line or one JSON object. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "fs/base/text.h"
#include "staging/copy/message.h"
#include "tools/stagectl/command.h"
#include "tools/stagectl/transfer/watch.h"

/* In a log, lines start soon and grow rare. */
#define FIRST_LINE_NS NS_PER_S
#define LONGEST_GAP_NS (60 * NS_PER_S)
#define BAR_CELLS 20

static double seconds_of(const json_t *transfer)
{
	return json_number_value(json_object_get(transfer, "seconds"));
}

static uint64_t rate_of(const json_t *transfer)
{
	return seconds_of(transfer) > 0 ? (uint64_t)((double)json_get_int(transfer, "bytes") / seconds_of(transfer))
					: 0;
}

/* From 0 to 1. A file counts for a little even if it is empty. */
static double share_done(const json_t *transfer)
{
	const double file_cost = 65536;
	const double total = (double)json_get_int(transfer, "total_bytes") +
			     file_cost * (double)json_get_int(transfer, "total_files");
	const double done =
		(double)json_get_int(transfer, "done_bytes") + file_cost * (double)json_get_int(transfer, "files");

	return total > 0 ? MIN(done / total, 1) : 0;
}

static char *progress_text(const json_t *transfer)
{
	const double done = share_done(transfer);
	const int64_t left_s = done > 0 ? (int64_t)MIN(seconds_of(transfer) * (1 - done) / done, 1e7) : -1;
	char left[48] = "";

	if (!strcmp(json_get_word(transfer, "state"), "queued"))
		return xstrdup("waiting for an earlier transfer of the same files");
	if (left_s >= 0)
		snprintf(left, sizeof(left), ", %" PRId64 ":%02d:%02d left", left_s / 3600, (int)(left_s / 60 % 60),
			 (int)(left_s % 60));
	return xasprintf("%d%% of %s, %s/s%s, %" PRId64 " of %" PRId64 " files", (int)(100 * done),
			 size_text(json_get_int(transfer, "total_bytes")).text, size_text(rate_of(transfer)).text, left,
			 json_get_int(transfer, "files"), json_get_int(transfer, "total_files"));
}

void watcher_clear_bar(struct watcher *watcher)
{
	if (watcher->bar_shown)
		fputs("\r\033[K", stderr);
	watcher->bar_shown = false;
}

static void draw_bar(struct watcher *watcher, const char *text)
{
	const int full = (int)(BAR_CELLS * share_done(watcher->latest));
	struct winsize window = { 0 };
	char *line = xasprintf("[%.*s%*s] %s", full, "####################", BAR_CELLS - full, "", text);

	ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
	fprintf(stderr, "\r%.*s\033[K", (window.ws_col ? window.ws_col : 80) - 1, line);
	watcher->bar_shown = true;
	free(line);
}

static void show_progress(struct watcher *watcher)
{
	char *text = progress_text(watcher->latest);

	if (isatty(STDERR_FILENO) && !watcher->dry_run) {
		draw_bar(watcher, text);
	} else if (watcher->progress && monotonic_ns() >= watcher->next_line_ns) {
		notice("%s", text);
		watcher->line_gap_ns = MIN(MAX(2 * watcher->line_gap_ns, FIRST_LINE_NS), LONGEST_GAP_NS);
		watcher->next_line_ns = monotonic_ns() + watcher->line_gap_ns;
	}
	free(text);
}

static void show_note(struct watcher *watcher, json_t *note)
{
	char *message = json_get_bytes(note, "message");

	watcher_clear_bar(watcher);
	if (!strcmp(json_get_word(note, "kind"), "failure")) {
		failure("%s", message);
		json_object_del(note, "kind");
		json_array_append(watcher->errors, note);
	} else {
		warning("%s", message);
		json_array_append(watcher->warnings, json_object_get(note, "message"));
	}
	watcher->notes_shown++;
	free(message);
}

static void show_planned(struct watcher *watcher, json_t *entry)
{
	char *paths[] = { json_get_bytes(entry, "source"), json_get_bytes(entry, "target") };

	if (watcher->json) {
		json_object_del(entry, "kind");
		json_array_append(watcher->plan, entry);
	}
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		char *shown = printable(paths[i]);

		if (!watcher->json && json_get_bool(entry, "delete"))
			printf(i ? "%s\n" : "delete ", shown);
		else if (!watcher->json)
			printf(i ? " -> %s\n" : "%s", shown);
		free(shown);
		free(paths[i]);
	}
}

void watcher_event(void *arg, json_t *event)
{
	struct watcher *watcher = arg;
	json_t *transfer = json_object_get(event, "transfer"), *entry;
	size_t i;

	if (!watcher->errors) {
		watcher->errors = json_array();
		watcher->warnings = json_array();
		watcher->plan = json_array();
	}
	watcher->id = json_get_int(transfer ? transfer : json_object_get(event, "started"), "id");
	if (!transfer)
		return;
	json_decref(watcher->latest);
	watcher->latest = json_incref(transfer);
	json_array_foreach(json_object_get(event, "notes"), i, entry) {
		if (watcher->notes_to_skip)
			watcher->notes_to_skip--;
		else
			show_note(watcher, entry);
	}
	json_array_foreach(json_object_get(event, "plan"), i, entry)
		show_planned(watcher, entry);
	if (!json_get_bool(event, "ended"))
		show_progress(watcher);
}

static void print_summary(const struct watcher *watcher)
{
	static const char *const others[][2] = { { "salvaged", "of them in lost+found" },
						 { "unchanged", "unchanged" },
						 { "removed", "removed" },
						 { "deleted", "deleted at the target" },
						 { "skipped", "skipped" },
						 { "conflicts", "kept in both versions" },
						 { "failed", "failed" } };
	const json_t *transfer = watcher->latest;
	const char *state = json_get_word(transfer, "state");
	const int64_t files = json_get_int(transfer, watcher->dry_run ? "total_files" : "files");
	const int64_t reused = json_get_int(transfer, "reused_bytes");

	if (watcher->named)
		printf("transfer %" PRId64 ": ", watcher->id);
	printf("%s %s %" PRId64 " file%s, %s", watcher->dry_run ? "would stage" : "staged",
	       json_get_word(transfer, "direction"), files, files == 1 ? "" : "s",
	       size_text(json_get_int(transfer, watcher->dry_run ? "total_bytes" : "bytes")).text);
	if (!watcher->dry_run)
		printf(" in %.2f s (%s/s)", seconds_of(transfer), size_text(rate_of(transfer)).text);
	if (reused)
		printf(", %s already there", size_text(reused).text);
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		if (json_get_int(transfer, others[i][0]))
			printf(", %" PRId64 " %s", json_get_int(transfer, others[i][0]), others[i][1]);
	if (strcmp(state, "done") != 0 && strcmp(state, "failed") != 0)
		printf(", then was %s", state);
	putchar('\n');
}

static void print_what_next(const struct watcher *watcher)
{
	const char *state = json_get_word(watcher->latest, "state");
	const int64_t unshown = json_get_int(watcher->latest, "failed") + json_get_int(watcher->latest, "warned") -
				(int64_t)watcher->notes_shown;

	if (unshown > 0)
		notice("%" PRId64 " more failures and warnings are in the log of node %d", unshown,
		       (int)leader_of(watcher->id));
	if (!strcmp(state, "cancelled"))
		failure("transfer %" PRId64 " was cancelled", watcher->id);
	else if (strcmp(state, "done") != 0 && strcmp(state, "failed") != 0 && !watcher->dry_run)
		failure("transfer %" PRId64 " was %s; repeat the command to resume it, or clear its temporary files "
			"with 'stagectl cancel %" PRId64 "'",
			watcher->id, state, watcher->id);
}

int watcher_finish(struct watcher *watcher, json_t *results)
{
	const bool done = !strcmp(json_get_word(watcher->latest, "state"), "done");

	watcher_clear_bar(watcher);
	if (watcher->latest) {
		print_what_next(watcher);
		json_object_set(watcher->latest, "errors", watcher->errors);
		json_object_set(watcher->latest, "warnings", watcher->warnings);
		if (watcher->dry_run)
			json_object_set(watcher->latest, "plan", watcher->plan);
		if (results)
			json_array_append(results, watcher->latest);
		else if (watcher->json)
			json_print(stdout, watcher->latest);
		else
			print_summary(watcher);
	}
	json_decref(watcher->latest);
	json_decref(watcher->errors);
	json_decref(watcher->warnings);
	json_decref(watcher->plan);
	return done ? EXIT_DONE : EXIT_FAILED;
}
