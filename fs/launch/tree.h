/* What spawner.c, which runs the rounds, needs of tree.c, which decides who launches whom and speaks with hubs. */
#ifndef STAGEFS_LAUNCH_TREE_H
#define STAGEFS_LAUNCH_TREE_H

#include "fs/launch/link.h"
#include "fs/launch/types.h"

void tree_launch(struct spawner *spawner);
/* Sends a link's part of the round, if it has one. */
void tree_send(struct spawner *spawner, struct launcher_link *link);
/* `arg` is the spawner. Takes over the reference. */
void tree_hear(void *arg, struct launcher_link *link, json_t *answer);
/* The answer that was due will never come. */
void tree_lose(struct spawner *spawner, struct launcher_link *link, enum member_state state);

/* Takes over `words`. */
void member_refuse(struct spawned_node *member, char *words);

static inline bool member_has_failed(const struct spawned_node *member)
{
	return member->state >= MEMBER_REFUSED;
}

#endif
