/* What a writer does when its data does not fit. Each function waits, and returns 0 if another try is worthwhile. */
#ifndef STAGEFS_CLIENT_ROOM_H
#define STAGEFS_CLIENT_ROOM_H

#include "fs/client/locate.h"

/* What has been tried for one piece or append. Zeroed at first. */
struct room_tries {
	int nr_tries;
	int in_vain; /* with a backing directory: how many of them have freed nothing */
};

int room_for_piece(struct open_file *file, const struct located_range *piece, struct room_tries *tries);
/* Before an append, and after one that home has refused with `err`. */
void room_before_append(size_t len);
int room_for_append(struct open_file *file, size_t len, int err, struct room_tries *tries);

#endif
