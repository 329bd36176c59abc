/* Values as users type and read them: sizes, times, and words that go to a terminal or a shell. */
#ifndef STAGEFS_BASE_TEXT_H
#define STAGEFS_BASE_TEXT_H

#include <stdio.h>
#include <sys/types.h>

#include "fs/base/util.h"

#define MAX_CPUS 8192

/* Each returns 0, -EINVAL, or -ERANGE for a value that is too large. */
int parse_count(const char *text, uint64_t most, uint64_t *count);
/* "4096", "64M", "1.5T", "2GiB", "10kb": always in units of 1024. */
int parse_size(const char *text, uint64_t *bytes);
/* "80%", "12.5%": above 0, and at most 100. */
int parse_share(const char *text, double *share);
/* "10" and "10s", "500ms", "2m", "1.5h". */
int parse_time(const char *text, int64_t *ns);
/* "0,1", "48-51", "0-63:16": as taskset's --cpu-list. `cpus` has MAX_CPUS elements. */
int parse_cpus(const char *text, bool *cpus);

/*
 * Reads a line of a user's text file into `line`, which has `most` + 1 bytes, without its line feed. With `cr_ends`,
 * a carriage return ends it too. Returns its length plus 1, or 0 at the end of the file. -EILSEQ for a NUL byte,
 * -E2BIG for a longer line, and -EIO, with errno set, if the file cannot be read.
 */
ssize_t read_text_line(FILE *file, bool cr_ends, char *line, size_t most);
/* What follows UTF-8's byte-order mark, which Windows editors write; `line` itself if it has none. */
char *skip_byte_order_mark(char *line);

struct size_text {
	char text[16];
};

/* "512 B", "1.5 GiB". Use it in place: printf("%s", size_text(bytes).text). */
struct size_text size_text(uint64_t bytes);

/* These return text that the caller frees. */

/* Control characters become \n, \x1b and so on, so that a name can neither forge a line nor steer a terminal. */
char *printable(const char *text);
/* One word for a POSIX shell, in quotes only if it needs them. */
char *shell_quote(const char *word);
char *replace_all(const char *text, const char *mark, const char *with);

#endif
