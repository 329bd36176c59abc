/* Clears this job's temporary files out of a target's tree whose source is lost, so that no walk will come by. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "staging/copy/engine.h"

static void handle_names(struct mover *mover, struct batch *batch, bool temps, struct spool *pending)
{
	dispatch_op(mover, batch, TARGET, temps ? DO_DISCARD : DO_STAT, 0, NULL);
	batch_for_each(item, batch) {
		struct folder dir = { 0 };
		struct batch *below;

		if (temps || item->err || !S_ISDIR(item->stamp[TARGET].mode))
			continue;
		dir.path = path_join(batch->dir[TARGET].path, item->name[TARGET]);
		if (path_valid(dir.path)) {
			below = batch_new(&dir, &dir);
			batch_add_named(below, ".", ".");
			spool_put(pending, below);
		}
		free(dir.path);
	}
	batch->count = 0;
}

char *list_target_page(struct mover *mover, struct batch *here, struct request *request)
{
	struct worker_channel *channel;
	char *text = NULL;

	if (mover->stop || channel_get(mover, false, &channel))
		return NULL;
	request->offset = request->next;
	if (!dispatch(mover, here, request, channel))
		text = memcpy(xmalloc(request->data_out + 1), channel_memory(channel)->buffer, request->data_out);
	channel_put(channel);
	return text;
}

static void visit_names(struct mover *mover, struct batch *here, bool temps, struct spool *pending)
{
	struct request request = { .op = DO_LIST, .end = TARGET, .flags = temps ? WITH_TEMPS_ONLY : 0 };
	struct batch *batch = batch_like(here);
	struct list_entry entry;
	uint64_t hash;
	uint32_t tag;

	do {
		char *text = list_target_page(mover, here, &request);

		if (!text)
			break;
		for (const char *at = text; listed_next(&at, text + request.data_out, &entry);) {
			if (!temps || (temp_name_parse(entry.name, &tag, &hash) && tag == transfer_tag(false)))
				batch_add_named(batch, entry.name, entry.name);
			if (batch->count == BATCH_MOST_ITEMS)
				handle_names(mover, batch, temps, pending);
		}
		free(text);
	} while (request.next);
	handle_names(mover, batch, temps, pending);
	batch_free(batch);
}

void remove_temps(struct mover *mover, const char *target)
{
	const struct folder top = { .path = (char *)target };
	struct batch *here = batch_new(&top, &top);
	struct spool pending = { 0 };

	for (; here; here = spool_take(&pending)) {
		visit_names(mover, here, true, &pending);
		visit_names(mover, here, false, &pending);
		batch_free(here);
	}
	spool_clear(&pending);
}
