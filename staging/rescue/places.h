/* Where each inode goes in the target: under its names, or under lost+found if none of them can be reached. */
#ifndef STAGEFS_STAGING_RESCUE_PLACES_H
#define STAGEFS_STAGING_RESCUE_PLACES_H

#include "staging/rescue/catalog.h"

struct place {
	struct place *parent;  /* NULL for the top */
	struct object *object; /* NULL for a directory of our own */
	char *name;
	uint32_t depth;
	bool is_found; /* it lies in lost+found */
	/* Of a directory, once it has been made or tried. */
	bool is_tried, is_new;
	bool is_like_top;   /* a new file gets there what it would get in the top */
	uint32_t lent_mode; /* rights that its owner has for now */
	int err;
	uint64_t target_ino;
};

struct places {
	/* Each directory comes before what it holds, and all of that before what any later one holds. */
	struct place **all;
	size_t count, room;
	struct place *top;
	struct place *incomplete; /* in lost+found, for the surviving bytes of files that are not whole */
};

void places_plan(struct catalog *catalog, struct places *places);
void places_free(struct places *places);

/* From the top; "." for that itself. The caller frees it. */
char *place_path(const struct place *place);
/* `name`, cut short if need be, with a dot, the number in hexadecimal and `ending`. The caller frees it. */
char *name_with_number(const char *name, uint64_t number, const char *ending);

#endif
