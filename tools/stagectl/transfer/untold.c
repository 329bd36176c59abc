#include "tools/stagectl/transfer/untold.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "fs/control/record.h"
#include "tools/stagectl/command.h"

static json_t *list_in(json_t *record)
{
	if (!json_is_array(json_object_get(record, RECORD_UNTOLD)))
		json_object_set_new(record, RECORD_UNTOLD, json_array());
	return json_object_get(record, RECORD_UNTOLD);
}

static void add(json_t *record, void *request)
{
	json_array_append(list_in(record), request);
}

void untold_add(struct known_job *known, json_t *request)
{
	if (record_change(&known->tag, add, request) != 0)
		warning("the job does not know that this stage-out has failed; repeat it, or give 'down' --keep");
	json_decref(request);
}

static struct known_job *announced;

void untold_announce(struct known_job *known, json_t *request)
{
	json_object_set_new(request, "pid", json_integer(getpid()));
	announced = record_change(&known->tag, add, request) == 0 ? known : NULL;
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

void untold_withdraw(void)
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
	struct known_job *known = arg;
	json_t *list = list_in(record);
	struct reason unused;

	for (size_t i = 0; i < json_array_size(list);) {
		if (!has_failed(json_array_get(list, i)))
			i++;
		else if (job_request(known, "transfer-add", json_incref(json_array_get(list, i)), NULL, &unused) == 0)
			json_array_remove(list, i);
		else
			break;
	}
	json_object_set(known->record, RECORD_UNTOLD, list);
}

void untold_deliver(struct known_job *known)
{
	if (untold_any(known))
		record_change(&known->tag, deliver, known);
}

bool untold_any(const struct known_job *known)
{
	const json_t *list = json_object_get(known->record, RECORD_UNTOLD);

	for (size_t i = 0; i < json_array_size(list); i++)
		if (has_failed(json_array_get(list, i)))
			return true;
	return false;
}

void untold_inherit(json_t *record)
{
	for (const struct known_job *known = known_jobs(); known; known = known->next)
		if (untold_any(known) &&
		    !strcmp(json_get_word(known->record, "job_id"), json_get_word(record, "job_id")))
			json_array_extend(list_in(record), json_object_get(known->record, RECORD_UNTOLD));
}
