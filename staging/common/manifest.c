/*
 * White space separates names, and double quotes protect it. A quote also ends a name, and one that is not closed runs
 * to the end of the line. There are no escapes. '#' starts a comment in the first column only.
 */
#include "staging/common/manifest.h"

#include <string.h>

#define BLANKS " \t\r\v\f"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Returns 1, or 0 at the end. */
static int read_line(struct manifest *manifest, struct reason *why)
{
	size_t len = 0;
	int byte;

	manifest->line++;
	while ((byte = getc_unlocked(manifest->file)) != EOF && byte != '\n') {
		if (!byte)
			return reason_set(why, -EILSEQ, "it holds a NUL byte; if the file is UTF-16, save it as UTF-8");
		if (len == MANIFEST_LINE_MOST_BYTES)
			return reason_set(why, -E2BIG, "it is longer than the limit of %llu bytes",
					  MANIFEST_LINE_MOST_BYTES);
		manifest->text[len++] = (char)byte;
	}
	if (ferror(manifest->file))
		return reason_set(why, -EIO, "it cannot be read: %s", strerror(errno));
	if (byte == EOF && !len)
		return 0;
	if (manifest->line > MANIFEST_MOST_LINES)
		return reason_set(why, -E2BIG, "a manifest has at most %u lines; name directories, or split it",
				  MANIFEST_MOST_LINES);
	manifest->bytes += len + 1;
	if (manifest->bytes > MANIFEST_MOST_BYTES)
		return reason_set(why, -E2BIG, "a manifest has at most %llu MiB; name directories, or split it",
				  MANIFEST_MOST_BYTES / MIB);
	while (len && strchr(BLANKS, manifest->text[len - 1]))
		len--;
	manifest->text[len] = '\0';
	return 1;
}

/* Cuts the text into names, and returns how many there are. */
static size_t split(char *at, const char *names[2])
{
	size_t count = 0;
	bool quoted = false;

	for (;;) {
		size_t len;
		char stop;

		if (!quoted) {
			at += strspn(at, BLANKS);
			if (!*at)
				return count;
			quoted = *at == '"';
			at += quoted;
		}
		len = strcspn(at, quoted ? "\"" : BLANKS "\"");
		stop = at[len];
		at[len] = '\0';
		if (count < 2)
			names[count] = at;
		count++;
		at += len + (stop != '\0');
		quoted = !quoted && stop == '"';
	}
}

int manifest_next(struct manifest *manifest, struct reason *why)
{
	int more;

	while ((more = read_line(manifest, why)) > 0) {
		char *text = manifest->text;
		bool has_return;
		size_t count;

		/* On any line, since manifests get joined with cat. */
		if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
			text += strlen(BYTE_ORDER_MARK);
		has_return = strchr(text, '\r');
		count = *text == '#' ? 0 : split(text, manifest->names);
		if (count == 2 && *manifest->names[0] && *manifest->names[1])
			return 1;
		/* After a comment, the whole file would be skipped without a word. */
		if (has_return)
			return reason_set(why, -EINVAL,
					  "lines end in carriage returns alone; save the file with line feeds");
		if (count == 2)
			return reason_set(why, -EINVAL, "a name is empty");
		if (count)
			return reason_set(why, -EINVAL,
					  "expected a source and a target, but found %zu name%s; put names with spaces "
					  "in double quotes",
					  count, count == 1 ? "" : "s");
	}
	return more;
}
