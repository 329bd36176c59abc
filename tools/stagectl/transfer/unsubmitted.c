#include "tools/stagectl/transfer/unsubmitted.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/record.h"
#include "tools/stagectl/command.h"

static json_t *list_in(json_t *record)
{
	if (!json_is_array(json_object_get(record, RECORD_UNSUBMITTED)))
		json_object_set_new(record, RECORD_UNSUBMITTED, json_array());
	return json_object_get(record, RECORD_UNSUBMITTED);
}

static void add(json_t *record, void *request)
{
	json_array_append(list_in(record), request);
}

void unsubmitted_add(struct job_handle *handle, json_t *request)
{
	if (record_change(&handle->tag, add, request) != 0)
		warning("the job does not know that this stage-out has failed; repeat it, or give 'down' --keep");
	json_decref(request);
}

static struct job_handle *announced;

void unsubmitted_announce(struct job_handle *handle, json_t *request)
{
	json_object_set_new(request, "pid", json_integer(getpid()));
	announced = record_change(&handle->tag, add, request) == 0 ? handle : NULL;
	json_decref(request);
}

static void withdraw(json_t *record, void *arg)
{
	json_t *list = list_in(record);

	(void)arg;
	for (size_t i = json_array_size(list); i--;)
		if (json_get_int(json_array_get(list, i), "pid") == getpid())
			json_array_remove(list, i);
}

void unsubmitted_withdraw(void)
{
	if (announced)
		record_change(&announced->tag, withdraw, NULL);
	announced = NULL;
}

static bool has_failed(const json_t *request)
{
	const pid_t pid = (pid_t)json_get_int(request, "pid");

	return pid <= 0 || kill(pid, 0) != 0;
}

static void deliver(json_t *record, void *arg)
{
	struct job_handle *handle = arg;
	json_t *list = list_in(record);
	struct reason unused;

	for (size_t i = 0; i < json_array_size(list);) {
		if (!has_failed(json_array_get(list, i)))
			i++;
		else if (job_request(handle, "transfer-add", json_incref(json_array_get(list, i)), NULL, &unused) == 0)
			json_array_remove(list, i);
		else
			break;
	}
	json_object_set(handle->record, RECORD_UNSUBMITTED, list);
}

void unsubmitted_deliver(struct job_handle *handle)
{
	if (unsubmitted_any(handle))
		record_change(&handle->tag, deliver, handle);
}

bool unsubmitted_any(const struct job_handle *handle)
{
	const json_t *list = json_object_get(handle->record, RECORD_UNSUBMITTED);

	for (size_t i = 0; i < json_array_size(list); i++)
		if (has_failed(json_array_get(list, i)))
			return true;
	return false;
}

void unsubmitted_inherit(json_t *record)
{
	for (const struct job_handle *handle = jobs_list(); handle; handle = handle->next)
		if (unsubmitted_any(handle) &&
		    !strcmp(json_get_word(handle->record, "job_id"), json_get_word(record, "job_id")))
			json_array_extend(list_in(record), json_object_get(handle->record, RECORD_UNSUBMITTED));
}
