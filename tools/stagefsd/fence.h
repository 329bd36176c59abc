/* Giving nodes up, and what this daemon knows of that: the job's lineage (staging/rescue/lineage.h). For fibers. */
#ifndef STAGEFS_STAGEFSD_FENCE_H
#define STAGEFS_STAGEFSD_FENCE_H

#include "staging/rescue/lineage.h"

/* Borrowed. */
json_t *fence_lineage(void);
/* Before rpc_start(): takes in the lineage that this daemon starts with. */
void fence_start(const json_t *first);
/* Refuses the daemons that `news` outdates, and then records it in the store. Only that can fail. Waits. */
int fence_learn(const json_t *news);
/* The same for one node. */
int fence_raise(uint32_t number, struct least_epochs least);
/* Whether the node answers now. node_answers() would take a word of a moment ago for that. */
bool fence_node_answers(uint32_t number);
/* Has every node that answers refuse all daemons that the node has had. Returns whether its partner does. */
bool fence_out(uint32_t number);

void fence_init(void);

#endif
