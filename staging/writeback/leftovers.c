#include "staging/writeback/leftovers.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/clock.h"
#include "fs/base/log.h"
#include "fs/cluster/job.h"
#include "staging/copy/dispatch.h"
#include "staging/writeback/backing_index.h"
#include "staging/writeback/backing_io.h"
#include "staging/writeback/oplog_pack.h"
#include "staging/writeback/report.h"

/* The tree may be huge, and the job's time is running out. */
#define MOST_DIRS 256
#define LEAST_DIRS 8
#define SEARCH_NS NS_PER_S

static struct {
	json_t *paths; /* as json_bytes(); at most REPORT_MOST_LINES */
	bool has_more;
	bool searching;
	struct waitq searched;
} found;

void leftovers_note(const char *dir, const char *name)
{
	json_t *entry;
	uint64_t hash;
	uint32_t tag;
	char *path;

	if (!name_is_leftover(name) || name_is_hidden(name) ||
	    (temp_name_parse(name, &tag, &hash) && tag == transfer_tag(false)))
		return;
	path = path_join(dir, name);
	entry = json_bytes(path);
	found.paths = found.paths ? found.paths : json_array();
	for (size_t i = 0; entry && i < json_array_size(found.paths); i++)
		if (json_equal(json_array_get(found.paths, i), entry)) {
			json_decref(entry);
			entry = NULL;
		}
	if (entry && json_array_size(found.paths) < REPORT_MOST_LINES) {
		log_warning("%s is another job's temporary file", path);
		json_array_append(found.paths, entry);
	} else if (entry) {
		found.has_more = true;
	}
	json_decref(entry);
	free(path);
}

/* Only its first page. Adds its subdirectories to `dirs`. */
static void look_in(const char *dir, char **dirs, size_t *nr_dirs)
{
	struct request request = { .op = DO_LIST, .end = TARGET, .flags = WITH_TEMPS_TOO | WITH_DIRS_ONLY };
	struct batch *batch = backing_io_batch(dir);
	struct worker_channel *channel;
	struct list_entry entry;

	if (!backing_io_begin(&channel)) {
		const char *at = backing_io_buffer(channel);
		const char *end = backing_io_run(channel, batch, &request) ? at : at + request.data_out;

		while (listed_next(&at, end, &entry))
			if (name_is_leftover(entry.name))
				leftovers_note(dir, entry.name);
			else if (*nr_dirs < MOST_DIRS && strlen(dir) + 1 + strlen(entry.name) <= PATH_MOST_BYTES)
				dirs[(*nr_dirs)++] = path_join(dir, entry.name);
		backing_io_end(channel);
	}
	batch_free(batch);
}

/* One that a listing met long ago may have been a running job's, and have got its real name since. */
static void forget_the_gone(void)
{
	for (size_t i = json_array_size(found.paths); i-- > 0;) {
		char *path = json_bytes_dup(json_array_get(found.paths, i));
		struct stat_query query = { .path = path };

		backing_stat(&query, 1, 0);
		if (!query.err && !query.stamp.mode)
			json_array_remove(found.paths, i);
		free(path);
	}
}

static void search(void *arg)
{
	const int64_t deadline_ns = awake_ns() + SEARCH_NS;
	char **dirs = xcalloc(MOST_DIRS, sizeof(*dirs));
	size_t nr_dirs = 1;

	(void)arg;
	forget_the_gone();
	dirs[0] = xstrdup(job.backing_path);
	for (size_t i = 0; i < nr_dirs; i++) {
		if (i < LEAST_DIRS || time_left_ns(deadline_ns))
			look_in(dirs[i], dirs, &nr_dirs);
		free(dirs[i]);
	}
	free(dirs);
	found.searching = false;
	waitq_wake_all(&found.searched);
}

void leftovers_report(json_t *warnings)
{
	if (!found.searching) {
		found.searching = true;
		fiber_spawn(search, NULL);
	}
	if (found.searching)
		waitq_wait(&found.searched, awake_ns() + job.timeout_ns);
	for (size_t i = 0; i < json_array_size(found.paths); i++) {
		char *path = json_bytes_dup(json_array_get(found.paths, i));
		char *line = xasprintf("%s is another job's temporary file%s%s", path,
				       i || !found.has_more ? "" : ", and so are more than those named here",
				       i ? "" : "; once that job and its stores are gone, look at it and delete it");

		json_array_append_new(warnings, json_bytes(line));
		free(line);
		free(path);
	}
}
