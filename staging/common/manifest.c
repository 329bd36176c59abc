/*
 * White space separates names, and double quotes protect it. A quote also ends a name, and one that is not closed runs
 * to the end of the line. There are no escapes. '#' starts a comment in the first column only.
 */
#include "staging/common/manifest.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "fs/base/text.h"

#define BLANKS " \t\r\v\f"

static int check_size(uint64_t lines, uint64_t bytes, struct reason *why)
{
	if (lines > MANIFEST_MOST_LINES)
		return reason_set(why, -E2BIG, "a manifest has at most %u lines; name directories, or split it",
				  MANIFEST_MOST_LINES);
	if (bytes > MANIFEST_MOST_BYTES)
		return reason_set(why, -E2BIG, "a manifest has at most %llu MiB; name directories, or split it",
				  MANIFEST_MOST_BYTES / MIB);
	return 0;
}

static int refuse_unread(struct reason *why)
{
	return reason_set(why, -EIO, "it cannot be read: %s", strerror(errno));
}

/* Reads to the end, or to what read_line() will refuse anyway. `copy_fd` may be -1. */
static int skim(struct manifest *manifest, int fd, int copy_fd, struct reason *why)
{
	uint64_t bytes = 0, line_start = 0;
	ssize_t got;

	while (bytes - line_start <= MANIFEST_LINE_MOST_BYTES && (got = read(fd, manifest->text, 64 * KIB)) != 0) {
		if (got < 0 || (copy_fd >= 0 && write(copy_fd, manifest->text, (size_t)got) != got))
			return refuse_unread(why);
		for (const char *at = manifest->text; at < manifest->text + got; at++) {
			bytes++;
			if (*at != '\n')
				continue;
			if (check_size(manifest->line, bytes, why) != 0)
				return -E2BIG;
			manifest->line++;
			line_start = bytes;
		}
	}
	return 0;
}

/* The caller takes minutes over the most lines, so a manifest is measured first. A pipe's is kept in memory for that.
 */
static int measure(struct manifest *manifest, struct reason *why)
{
	const int fd = fileno(manifest->file);
	const off_t start = lseek(fd, 0, SEEK_CUR);
	const int copy_fd = start < 0 && errno == ESPIPE ? memfd_create("manifest", MFD_CLOEXEC) : -1;
	int err;

	if (start < 0 && copy_fd < 0)
		return 0;
	manifest->line = 1;
	err = skim(manifest, fd, copy_fd, why);
	if (!err && ((copy_fd >= 0 && dup2(copy_fd, fd) < 0) || lseek(fd, MAX(start, 0), SEEK_SET) < 0))
		err = refuse_unread(why);
	if (copy_fd >= 0)
		close(copy_fd);
	manifest->line = err ? manifest->line : 0;
	return err;
}

/* Returns 1, or 0 at the end. */
static int read_line(struct manifest *manifest, struct reason *why)
{
	const ssize_t got = read_text_line(manifest->file, false, manifest->text, MANIFEST_LINE_MOST_BYTES);
	size_t len = (size_t)got - 1;

	manifest->line++;
	if (got == -EILSEQ)
		return reason_set(why, -EILSEQ, "it holds a NUL byte; if the file is UTF-16, save it as UTF-8");
	if (got == -E2BIG)
		return reason_set(why, -E2BIG, "it is longer than the limit of %llu bytes", MANIFEST_LINE_MOST_BYTES);
	if (got <= 0)
		return got ? refuse_unread(why) : 0;
	manifest->bytes += (uint64_t)got;
	if (check_size(manifest->line, manifest->bytes, why) != 0)
		return -E2BIG;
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
	int more = manifest->line ? 0 : measure(manifest, why);

	if (more < 0)
		return more;
	while ((more = read_line(manifest, why)) > 0) {
		/* On any line, since manifests get joined with cat. */
		char *text = skip_byte_order_mark(manifest->text);
		const bool has_return = strchr(text, '\r');
		size_t count;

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
