#include "tools/stagefsd/survey.h"

#include <stdlib.h>

#include "fs/job/job.h"

#define SURVEY_WIDTH 256

struct survey survey_begin(void)
{
	return (struct survey){ .nodes = xcalloc(job.nr_nodes, sizeof(struct survey_node)), .errors = json_array() };
}

void survey_one(struct survey *survey, uint32_t node, const char *name, json_t *args)
{
	struct survey_node *asked = &survey->nodes[node];
	struct reason why;
	int err;

	json_decref(asked->reply);
	asked->reply = NULL;
	if (asked->lost)
		return;
	err = control_ask(node, name, args, &asked->reply, &why);
	if (err == -EHOSTDOWN) {
		asked->lost = true;
		survey->nr_lost++;
	} else if (err) {
		char *line = xasprintf("node %u (%s): %s", node, job.nodes[node].host, why.text);

		json_array_append_new(survey->errors, json_bytes(line));
		free(line);
	}
}

struct round {
	struct survey *survey;
	const char *name;
	json_t *args;
};

static int ask_node(void *arg, size_t node)
{
	const struct round *round = arg;

	survey_one(round->survey, (uint32_t)node, round->name, round->args);
	return 0;
}

void survey_all(struct survey *survey, const char *name, json_t *args)
{
	fiber_each(job.nr_nodes, SURVEY_WIDTH, ask_node, &(struct round){ survey, name, args });
}

void survey_end(struct survey *survey)
{
	for (uint32_t n = 0; n < job.nr_nodes; n++)
		json_decref(survey->nodes[n].reply);
	free(survey->nodes);
	json_decref(survey->errors);
}
