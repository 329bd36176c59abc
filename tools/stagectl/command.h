/* stagectl's commands, and what they share: reading options, and speaking to the user. */
#ifndef STAGEFS_STAGECTL_COMMAND_H
#define STAGEFS_STAGECTL_COMMAND_H

#include <stdbool.h>
#include <stddef.h>

/* Set by `run` for its stage-outs, if its command has failed. */
#define AFTER_FAILURE_VARIABLE "STAGEFS_COMMAND_FAILED"
/* Set by `run` for a stage-out whose patterns it has made up: the user has not given up what they leave out. */
#define MADE_UP_PATTERNS_VARIABLE "STAGEFS_PATTERNS_MADE_UP"
/* Set by `run` for its `up`: the second as well if the command is to run in place. */
#define FOR_RUN_VARIABLE "STAGEFS_FOR_RUN"
#define IN_PLACE_VARIABLE "STAGEFS_IN_PLACE"
/* Set by `run` for a stage-out: the number under which the early passes of that --out ran. */
#define RUN_PAIR_VARIABLE "STAGEFS_RUN_PAIR"

enum {
	EXIT_DONE = 0,
	EXIT_FAILED = 1, /* something was not done */
	EXIT_USAGE = 2,	 /* the command line is wrong */
};

/* A row of a command's options, which also prints its --help. The table ends with a zeroed row. */
struct command_option {
	const char *name;  /* without the dashes */
	const char *value; /* what --help calls its value; NULL if it takes none */
	const char *help;
};

struct command {
	const char *name;
	const char *operands;		      /* "[OPTION]... SRC... DST" */
	const char *summary;		      /* one line, for the list of commands */
	const char *details;		      /* lines for --help, each with its line feed; may be NULL */
	const char *examples;		      /* likewise, each indented by two spaces */
	const struct command_option *options; /* may be NULL */
	/*
	 * Called for each option in order, with its index in `options`; `value` is NULL if it takes none. Returns 0, or
	 * usage_error(). Options may come after operands, and "--" ends them.
	 */
	int (*take_option)(size_t index, const char *value);
	/* Optional: whether --help leaves that option out. It is still parsed, so that a refusal can say why. */
	bool (*hides_option)(size_t index);
	/* Optional: completes `options` before they are used. */
	void (*fill_options)(void);
	/* Optional: gets each operand before "--", in its turn among the options, and run() only those after it. */
	int (*take_operand)(const char *word);
	/* Gets the operands alone, from argv[0]. Returns the exit status. Standard output is checked afterwards. */
	int (*run)(int argc, char **argv);
	bool runs_operands; /* they are a command line, so the first of them ends the options */
};

/* main.c lists these. */
extern const struct command up_command, down_command, status_command, where_command, layout_command;
extern const struct command in_command, out_command, wait_command, cancel_command, run_job_command;
extern const struct command exec_command, report_command, doctor_command;
extern const struct command rescue_command, prefetch_command, flush_command;
/* Not for users, but steps of `run`. One takes MOUNT DIR; the other is a `down` for which no file is unsaved. */
#define STEP_SAVE_UNSAVED "--save-unsaved"
#define STEP_DROP_UNSAVED "--drop-unsaved"
/* Takes MOUNT and a JSON array of the nodes that are known to be lost; prints another once that is no longer true. */
#define STEP_WATCH "--watch-nodes"
extern const struct command save_unsaved_step, drop_unsaved_step, watch_step;
/* As `stagectl out MOUNT TARGET`, but only for the files that are unsaved. Returns the exit status. */
int stage_out_unsaved(char *mount, char *target);

/* The path of stagefsd, which lies beside this program. The caller frees it. NULL, after saying why, without /proc. */
char *daemon_path(void);

/* Each prints one line to standard error, after "stagectl: ", with control characters made printable. */
void notice(const char *format, ...) __attribute__((format(printf, 1, 2)));
void warning(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Returns EXIT_FAILED. */
int failure(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* Also points to the command's --help. Returns EXIT_USAGE. */
int usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
