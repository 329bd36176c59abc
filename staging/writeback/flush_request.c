#include "staging/writeback/flush_request.h"

#include <stdlib.h>

#include "staging/writeback/pass.h"

#define OPEN_LINE "%s%s is being written, and gets there when it is closed"
#define MOST_ATTEMPTS 30
#define MOST_VAIN_RETRIES 3
#define MOST_RETRIES 1000
#define STARVED_NS (3 * OVERDUE_NS)

/* Something that a flush request still waits for. */
struct awaited_item {
	struct table_link by_key;
	struct list link;
	unsigned int attempt; /* the latest that found it undone */
};

static void add_failure(struct message_list *lines, const char *path, int err)
{
	messages_add(lines, "cannot write back %s%s: %s", job.backing_path, path && path[1] ? path : "",
		     report_strerror(err));
}

/* Calls `visit` for each name or inode that the pass has left undone. An inode that has no name here has no path. */
static void each_undone(struct flush_pass *pass,
			void (*visit)(void *arg, const char *path, struct item_status status, const uint64_t keys[3]),
			void *arg)
{
	list_for_each(entry, &pass->entries, struct dirty_entry, link) {
		const uint64_t keys[3] = { entry->dir->ino, entry->by_name.subkey,
					   entry->target ? entry->target->ino : 0 };
		char *path = dirty_entry_status(entry).outcome ? dirty_entry_path(entry) : NULL;

		if (path)
			visit(arg, path, dirty_entry_status(entry), keys);
		free(path);
	}
	list_for_each(inode, &pass->inodes, struct dirty_inode, link)
		if (inode->status.outcome && list_empty(&inode->entries) && !(inode->named && inode->state.err))
			visit(arg, inode->path, inode->status, (const uint64_t[3]){ 0, 0, inode->ino });
}

static void note_error(void *errors, const char *path, struct item_status status, const uint64_t keys[3])
{
	(void)keys;
	if (status.outcome == FAILED)
		add_failure(errors, path, status.err);
}

void pass_list_errors(struct flush_pass *pass, struct message_list *errors)
{
	messages_add_all(errors, &pass->general_errors);
	each_undone(pass, note_error, errors);
}

void pass_list_delays(struct flush_pass *pass, struct message_list *busy, struct message_list *open)
{
	const int64_t now_ns = realtime_ns();

	list_for_each(file, &pass->inodes, struct dirty_inode, link) {
		const struct dirty_entry *entry = list_first(&file->entries, struct dirty_entry, of_target);
		const int64_t age_ns = now_ns - file->note.first_closed_ns;
		char *path;

		if (!entry || (file->status.outcome != OPEN && file->status.outcome != AGAIN))
			continue;
		path = dirty_entry_path(entry);
		if (file_is_reopened(pass, file) && age_ns > STARVED_NS)
			messages_add(busy,
				     "cannot write back %s%s: For %lld s it has changed faster than it can be copied",
				     job.backing_path, path, age_ns / NS_PER_S);
		else if (file->status.outcome == OPEN)
			messages_add(open, OPEN_LINE, job.backing_path, path);
		free(path);
	}
}

struct request_review {
	struct flush_request *request;
	bool awaits_all;
	size_t held, again;
	char *example; /* a path that is held, or keeps changing */
};

static bool is_awaited(const struct flush_request *request, uint64_t key, uint64_t subkey)
{
	const struct awaited_item *item = table_find(&request->awaited, key, subkey, struct awaited_item, by_key);

	return item && item->attempt + 1 >= request->attempts;
}

static void await_item(struct flush_request *request, uint64_t key, uint64_t subkey)
{
	struct awaited_item *item = table_find(&request->awaited, key, subkey, struct awaited_item, by_key);

	if (!item) {
		item = xcalloc(1, sizeof(*item));
		table_insert(&request->awaited, &item->by_key, key, subkey);
		list_append(&request->awaited_list, &item->link);
	}
	item->attempt = request->attempts;
}

/* What was done in one attempt is current as of the call, whatever has happened to it since. */
static void review_item(void *arg, const char *path, struct item_status status, const uint64_t keys[3])
{
	struct request_review *review = arg;
	struct flush_request *request = review->request;

	if (path ? !scope_concerns(&request->scope, path) : request->scope.count)
		return;
	if (!review->awaits_all && !is_awaited(request, keys[0], keys[1]) && !is_awaited(request, keys[2], 0))
		return;
	if (keys[0])
		await_item(request, keys[0], keys[1]);
	if (keys[2])
		await_item(request, keys[2], 0);
	if (status.outcome == FAILED)
		add_failure(&request->failures, path, status.err);
	else if (status.outcome == OPEN && request->final)
		messages_add(&request->failures, "cannot write back %s%s: It is still open for writing",
			     job.backing_path, path);
	else if (status.outcome == OPEN)
		messages_add(&request->warnings, OPEN_LINE, job.backing_path, path);
	else if (++*(status.outcome == HELD ? &review->held : &review->again) && path && !review->example)
		review->example = xstrdup(path);
}

static bool is_settled(struct flush_request *request, struct flush_pass *pass, const struct message_list *errors,
		       bool awaits_all)
{
	struct request_review review = { .request = request, .awaits_all = awaits_all || !request->attempts };
	const char *example;
	bool stuck;

	request->attempts++;
	request->idle_attempts = pass->widened && !pass->in_vain ? 0 : request->idle_attempts + 1;
	messages_clear(&request->failures);
	messages_clear(&request->warnings);
	messages_add_all(&request->failures, &pass->general_errors);
	each_undone(pass, review_item, &review);
	example = review.example && review.example[1] ? review.example : "";
	request->tried_express |= review.held || review.again;
	stuck = review.held && !pass->scope.count && errors->count;
	if (stuck && !request->failures.count)
		messages_add_all(&request->failures, errors);
	if (stuck)
		messages_add(&request->failures, "%zu later changes wait for that, such as of %s%s", review.held,
			     job.backing_path, example);
	else if ((review.held || review.again) && request->idle_attempts >= MOST_ATTEMPTS)
		messages_add(&request->failures, "cannot write back %s%s: It keeps changing", job.backing_path,
			     example);
	free(review.example);
	if (pass->widened && request->attempts < MOST_ATTEMPTS && (review.again || !request->failures.count))
		return false;
	return request->failures.count || !(review.held || review.again);
}

/* No pass follows the job's last, so transient failures are retried: for longer while recovery makes progress. */
static bool deserves_retry(struct flush_request *request, const struct flush_pass *pass)
{
	if (request->nr_recovered != oplog_nr_recovered())
		request->vain_retries = request->idle_attempts = 0;
	request->nr_recovered = oplog_nr_recovered();
	return request->final && pass->transient_failure && request->vain_retries++ < MOST_VAIN_RETRIES &&
	       request->attempts < MOST_RETRIES;
}

bool flush_request_review(struct flush_request *request, struct flush_pass *pass, const struct message_list *errors,
			  bool awaits_all)
{
	const bool settled = is_settled(request, pass, errors, awaits_all);

	if (settled && request->failures.count)
		return !deserves_retry(request, pass);
	if (request->audit == AUDIT_DUE && !pass->general_errors.count && !oplog_doubt())
		request->audit = AUDIT_NONE;
	if (!settled || !request->audit)
		return settled;
	request->audit = AUDIT_DUE;
	return false;
}

void flush_request_clear(struct flush_request *request)
{
	list_for_each(item, &request->awaited_list, struct awaited_item, link)
		free(item);
	free(request->awaited.buckets);
	scope_clear(&request->scope);
	messages_clear(&request->failures);
	messages_clear(&request->warnings);
}
