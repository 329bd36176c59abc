/* What crew.c, which runs the rounds, needs of tree.c, which decides who launches whom and speaks with hubs. */
#ifndef STAGEFS_LAUNCH_TREE_H
#define STAGEFS_LAUNCH_TREE_H

#include "fs/launch/crew.h"
#include "fs/launch/link.h"

void tree_launch(struct crew *crew);
/* Sends a link's part of the round, if it has one. */
void tree_send(struct crew *crew, struct link *link);
/* `arg` is the crew. Takes over the reference. */
void tree_hear(void *arg, struct link *link, json_t *answer);
/* The answer that was due will never come. */
void tree_lose(struct crew *crew, struct link *link, enum member_state state);

/* Takes over `words`. */
void member_refuse(struct member *member, char *words);

static inline bool member_has_failed(const struct member *member)
{
	return member->state >= MEMBER_REFUSED;
}

#endif
