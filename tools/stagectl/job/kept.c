#include "tools/stagectl/job/kept.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/text.h"
#include "fs/cluster/options.h"
#include "fs/control/record.h"
#include "tools/stagectl/command.h"

/* The hosts on which a node answered, or those on which none did, with commas. The caller frees it. */
static char *list_hosts(const json_t *record, const json_t *outcome, bool answered)
{
	json_t *lost = json_object(), *live = json_object(), *silent = json_object(), *row;
	char *text = NULL, number[24];
	const char *host;
	size_t i, len;
	FILE *list = open_memstream(&text, &len);

	if (!list)
		abort();
	json_array_foreach(json_object_get(outcome, "lost"), i, row) {
		snprintf(number, sizeof(number), "%lld", (long long)json_get_int(row, "node"));
		json_object_set_new(lost, number, json_true());
	}
	json_array_foreach(json_object_get(record, "nodes"), i, row) {
		snprintf(number, sizeof(number), "%zu", i);
		json_object_set_new(json_object_get(lost, number) ? silent : live, json_get_word(row, "host"),
				    json_true());
	}
	json_object_foreach(answered ? live : silent, host, row)
		if (answered || !json_object_get(live, host))
			fprintf(list, "%s%s", ftell(list) ? "," : "", host);
	fclose(list);
	json_decref(silent);
	json_decref(live);
	json_decref(lost);
	return text;
}

static void put_word(const char *before, const json_t *value, const char *batch_id)
{
	char *text = json_bytes_dup(value), *filled, *quoted;

	if (!text)
		return;
	filled = replace_all(text, "{job}", batch_id ? batch_id : "{job}");
	quoted = shell_quote(filled);
	fprintf(stderr, " %s%s", before, quoted);
	free(quoted);
	free(filled);
	free(text);
}

static void tell_rescue(const json_t *record, const char *hosts)
{
	const json_t *options = json_object_get(record, "options"), *store;
	char *batch_id = json_get_bytes(record, "batch_id"), *quoted = shell_quote(hosts);
	size_t i;

	notice("if a host stays away, this copies out what the others hold:");
	fprintf(stderr, "  stagectl rescue --hosts %s", quoted);
	put_word("--launcher ", json_object_get(options, option_name(OPTION_LAUNCHER)), batch_id);
	json_array_foreach(json_object_get(options, "stores"), i, store)
		put_word("", store, batch_id);
	fprintf(stderr, "%s rescued\n", i ? "" : " STORE");
	free(quoted);
	free(batch_id);
}

static void note_advised(json_t *record, void *unused)
{
	(void)unused;
	json_object_set_new(record, "advised", json_true());
}

/* Not through notice(): the commands are for pasting, so they must stand exactly as they are. */
void kept_tell(const struct job_handle *handle, const json_t *outcome)
{
	const bool has_copies = json_get_int(outcome, "copies") > 1;
	char *command, *store, *live, *silent;
	bool names_host;

	/* `run` tries a second `down` if the first has left something. */
	if (getenv(FOR_RUN_VARIABLE) && json_get_bool(handle->record, "advised"))
		return;
	record_change(&handle->tag, note_advised, NULL);
	command = json_get_bytes(outcome, "resume_command");
	store = json_bytes_dup(json_array_get(json_object_get(outcome, "stores"), 0));
	live = list_hosts(handle->record, outcome, true);
	silent = list_hosts(handle->record, outcome, false);
	names_host = *live && *silent;
	notice("the stores are kept%s%s; to open them again%s%.200s%s, run:", store ? ", such as " : "",
	       store ? store : "", names_host ? " once " : "", names_host ? silent : "",
	       !names_host	     ? ""
	       : strchr(silent, ',') ? " are back"
				     : " is back");
	fprintf(stderr, "  %s\n", command ? command : "stagectl up --resume, with the options that started the job");
	if (names_host && !has_copies)
		tell_rescue(handle->record, live);
	else if (json_array_size(json_object_get(outcome, "lost")))
		notice("if a node's store is gone for good, %s",
		       has_copies ? "add --rebuild, and put a spare host in its place"
				  : "'stagectl rescue' copies out what the others hold");
	if (store && batch_job_id())
		warning("many sites erase a node's disk when the batch job ends; save the results before then");
	free(silent);
	free(live);
	free(store);
	free(command);
}
