#include "fs/client/answers.h"

#include <stdlib.h>
#include <string.h>

#include "fs/base/memory.h"

#define MAX_BYTES (32 * MIB)
#define LIFE_NS (60 * NS_PER_S)
/* Keys share these, so a recall may needlessly void another key's answers. */
#define NR_SLOTS 16384

static void expire(struct expiry_link *link);

static struct table answers;
static struct expiry lives = { .life_ns = LIFE_NS, .expire = expire };
static size_t bytes;
static uint64_t voided_at[NR_SLOTS];

static void destroy(struct answer *answer)
{
	bytes -= sizeof(*answer) + answer->len;
	expiry_remove(&answer->life);
	table_remove(&answers, &answer->by_digest);
	free(answer);
}

static void expire(struct expiry_link *link)
{
	destroy(container_of(link, struct answer, life));
}

static uint64_t *slot(struct lease_key key)
{
	return &voided_at[table_hash(key.ino, key.part) % NR_SLOTS];
}

static struct answer *find(struct digest digest)
{
	return table_find(&answers, digest.words[0], digest.words[1], struct answer, by_digest);
}

struct answer *answers_find(struct digest digest, uint64_t first_serial)
{
	struct answer *answer = find(digest);

	if (!answer || answer->serial < first_serial)
		return NULL;
	for (uint32_t i = 0; i < answer->rep.nr_keys; i++)
		if (*slot(answer->keys[i]) > answer->serial)
			return NULL;
	return answer;
}

int answers_put(struct digest digest, const struct rpc *call, uint64_t serial, uint32_t asker)
{
	const struct borrow_rep *rep = call->rep;
	struct answer *answer = find(digest);

	if (rep->nr_keys > call->out_len / sizeof(struct lease_key))
		return -EPROTO;
	if (answer)
		destroy(answer);
	while (memory_bounds(bytes, MAX_BYTES) && (answer = list_first(&lives.items, struct answer, life.link))) {
		list_remove_first(&lives.items);
		destroy(answer);
	}
	answer = xmalloc(sizeof(*answer) + call->out_len);
	*answer = (struct answer){ .serial = serial, .asker = asker, .rep = *rep, .len = call->out_len };
	memcpy(answer->keys, call->out, call->out_len);
	table_insert(&answers, &answer->by_digest, digest.words[0], digest.words[1]);
	expiry_renew(&lives, &answer->life);
	bytes += sizeof(*answer) + answer->len;
	return 0;
}

void answers_void(struct lease_key key, uint64_t serial)
{
	*slot(key) = serial;
}
