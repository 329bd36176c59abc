/* Absolute paths without ".", ".." or doubled slashes, and the names that staging makes up. The caller frees text. */
#ifndef STAGEFS_STAGING_COMMON_PATH_H
#define STAGEFS_STAGING_COMMON_PATH_H

#include "fs/base/util.h"
#include "fs/proto/protocol.h"

/* Staging opens paths piece by piece, so these and not PATH_MAX are its limits. */
#define PATH_MOST_BYTES 32768
#define PATH_MOST_DEPTH 4096

#define BACKUP_SUFFIX ".prev"
/* Where a stage-out or a rescue puts what has lost its directory. */
#define LOST_AND_FOUND "lost+found"
/* In there, what is left of a file that is not whole. */
#define INCOMPLETE_FOLDER "incomplete"
#define INCOMPLETE_ENDING ".incomplete"
/* How many names are tried for a conflict. */
#define MOST_CONFLICT_MARKS 1000

/* The name "." stands for `dir` itself. */
char *path_join(const char *dir, const char *name);
char *path_parent(const char *path);
/* Borrowed from `path`; "." for the root. */
const char *path_name(const char *path);
/* Whether `path` is `dir` or lies below it. */
bool path_within(const char *path, const char *dir);
/* Shortens `dir` until `path` is within it. */
void path_widen(char *dir, const char *path);
/* Whether it has the form above, and keeps to the limits of paths and names. */
bool path_valid(const char *path);
/* Copies the next name into `name` and steps over it. Returns false at the end. */
bool path_step(const char **path, char name[NAME_BYTES + 1]);
uint64_t path_hash(const char *text);

struct name {
	char text[NAME_BYTES + 1];
};

/*
 * The name under which `name` is written. It has a fixed length, and the same job always picks the same, which is how
 * a later transfer finds what an earlier one left.
 */
struct name temp_name(uint32_t job_tag, const char *name);
/* Whether `name` is such a name; if so gives its tag, and path_hash() of the name that it stands for. */
bool temp_name_parse(const char *name, uint32_t *job_tag, uint64_t *name_hash);
/* Whether it is such a name, or one under which write-back keeps a file for a while. Of any job. */
bool name_is_leftover(const char *name);
/* NAME.prev. Returns false if that is too long. */
bool backup_name(const char *name, struct name *backup);
/* `name`, cut short if need be, with a dot, the number in hexadecimal and `ending`. The caller frees it. */
char *name_with_number(const char *name, uint64_t number, const char *ending);
/* Where the other version goes when both sides changed. `mark` is unique to the transfer. */
struct name conflict_name(const char *name, uint32_t mark);
/*
 * Where a file waits that an early copy has replaced. One that the job has never seen is no less visible than after a
 * stage-out; any other is hidden.
 */
struct name aside_name(uint32_t job_tag, const char *name, bool is_foreign);
/* Whether it is such a hidden name: of any job, or of this one. */
bool aside_name_is_hidden(const char *name);
bool aside_name_is_own(uint32_t job_tag, const char *name);

#endif
