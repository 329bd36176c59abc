#include "staging/rescue/save.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* A round needs room in the target twice where it replaces files, and is what an interruption loses. */
#define ROUND_FILES_PER_HOST 8192
#define ROUND_BYTES (1024 * MIB) /* only for one host: among many, a few large files would leave the rest idle */
#define INCOMPLETE_ENDING ".incomplete"

static size_t host_of(const struct saving *saving, const struct slice *slice)
{
	return catalog_store(&saving->catalog, slice->volume)->host;
}

static bool is_left_to_backing(const struct object *object)
{
	return object->flags & INODE_BACKED && object->trust == TRUST_SOUND && !fate_is_whole(object->fate);
}

static int create_here(const struct saving *saving, const struct object *object)
{
	const int fd =
		work_file_create(saving->target.work_fd, object->key.first, object->fate->size, &object->fate->mark);

	return fd < 0 ? fd : close_checked(fd, 0);
}

/* For a file that create_here() has made, once every host has written its share. */
static int finish_here(const struct saving *saving, const struct object *object)
{
	const int fd =
		openat(saving->target.work_fd, work_name(object->key.first).text, O_WRONLY | O_NOFOLLOW | O_CLOEXEC);
	int err;

	if (fd < 0)
		return -errno;
	err = temp_finish(fd, object->fate->size, &object->fate->mark);
	if (!err && object->fate->size)
		err = or_errno(fsync(fd));
	return close_checked(fd, err);
}

/* Returns how many bytes it has handed out. */
static uint64_t begin_file(struct saving *saving, struct object *object, struct rows *slices_by_host)
{
	struct rows own = ROWS_OF(struct slice);
	struct fate *fate = object->fate;
	const struct slice *slices;
	bool one_host = true;
	uint64_t bytes = 0;

	content_plan(&saving->catalog, object, fate, &own);
	slices = (const struct slice *)own.data;
	fate->has_bytes = own.count && !is_left_to_backing(object);
	for (size_t i = 1; i < own.count; i++)
		one_host &= host_of(saving, &slices[i]) == host_of(saving, slices);
	if (fate->has_bytes ? !one_host : fate_is_whole(fate))
		fate->err = create_here(saving, object);
	for (size_t i = 0; i < own.count && fate->has_bytes && !fate->err; i++) {
		struct slice *slice = rows_add(&slices_by_host[host_of(saving, &slices[i])], 0, 0);

		*slice = slices[i];
		slice->creates = one_host;
		bytes += slice->len;
	}
	rows_free(&own);
	return bytes;
}

static const char *link_target_of(const struct catalog *catalog, const struct object *object)
{
	rows_for_each_of(attribute, &catalog->attributes, object->key.first, struct attribute)
		if (!strcmp(attribute->name, XATTR_TARGET) && attribute->value_len &&
		    strlen(attribute_value(attribute)) == attribute->value_len)
			return attribute_value(attribute);
	return NULL;
}

static void begin_special(struct saving *saving, const struct object *object)
{
	const char *link_target = link_target_of(&saving->catalog, object);
	struct fate *fate = object->fate;

	if (!catalog_store(&saving->catalog, volume_of(ino_home(object->key.first), 0)))
		fate->doubt = "it was in a store that is missing";
	else if (object->trust != TRUST_SOUND || (S_ISLNK(object->mode) && !link_target))
		fate->doubt = "its records are damaged";
	else
		fate->err = target_make_special(&saving->target, object, link_target);
}

/* Returns the end of the round. */
static size_t begin_round(struct saving *saving, size_t start, struct rows *slices_by_host)
{
	size_t end = start, most = MIN(saving->places.count, start + ROUND_FILES_PER_HOST * saving->nr_hosts);

	for (uint64_t bytes = 0; end < most && (bytes < ROUND_BYTES || saving->nr_hosts > 1); end++) {
		struct object *object = saving->places.all[end]->object;

		if (!object || S_ISDIR(object->mode) || object->fate)
			continue;
		object->fate = xcalloc(1, sizeof(*object->fate));
		object->fate->losses = ROWS_OF(struct loss);
		if (S_ISREG(object->mode))
			bytes += begin_file(saving, object, slices_by_host);
		else
			begin_special(saving, object);
	}
	return end;
}

static void take_results(struct saving *saving, struct rows *slices)
{
	for (size_t i = 0; i < slices->count; i++) {
		const struct slice *slice = rows_at(slices, i);
		struct fate *fate = catalog_object(&saving->catalog, slice->key.first)->fate;

		if (slice->read_err)
			fate_lose(fate, slice->key.second, slice->key.second + slice->len, slice->volume,
				  LOSS_UNREADABLE);
		if (!fate->err)
			fate->err = slice->write_err;
	}
	rows_free(slices);
}

/* No daemon is left to say whether its writers closed it, and an open alone leaves no trace. */
static bool may_be_torn(const struct object *object)
{
	return S_ISREG(object->mode) &&
	       (object->flags & (INODE_TORN | INODE_STOPPED | INODE_UNSETTLED | INODE_CUTTING) || !object->fate->size);
}

/* A rescue has no record of what the job has read or written, so what is in the way is never taken for its own. */
static int land_as(struct saving *saving, const struct object *object, struct place *dir, const char *name,
		   uint32_t flags)
{
	struct replacement how = { .flags = may_be_torn(object) ? REPLACE_TORN : REPLACE_FOREIGN,
				   .mark = randombytes_random() };
	int err;

	how.flags |= saving->request->overwrite ? REPLACE_OVERWRITE : 0;
	err = target_land(&saving->target, object->key.first, dir, name, flags, &how);
	if (how.kept != KEPT_NOTHING)
		tell_kept(saving, dir, name, &how);
	return err;
}

static void land_whole(struct saving *saving, struct place *place)
{
	const struct object *object = place->object;
	const bool only_new = saving->result->unclean && !saving->request->overwrite;
	int err = target_enter(&saving->target, place->parent);

	if (err >= 0 && !object->fate->has_attrs)
		err = target_set_attrs(&saving->target, &saving->catalog, object, place->parent, place->name);
	if (err == -E_TAMPERED)
		object->fate->err = err;
	else if (err < 0 && !place->parent->err)
		tell_failure(saving, place, "set all its attributes", err);
	object->fate->has_attrs = !place->parent->err;
	err = object->fate->err;
	if (!err)
		err = land_as(saving, object, place->parent, place->name,
			      (object->nr_places > 1 ? LAND_MORE_NAMES : 0) | (only_new ? LAND_ONLY_NEW : 0));
	if (err) {
		tell_failure(saving, place, "save it", err);
		return;
	}
	saving->result->files++;
	saving->result->found += place->is_found;
	if (!object->fate->is_begun)
		saving->result->bytes += object->fate->size;
}

static void land_incomplete(struct saving *saving, struct place *place)
{
	struct place *folder = saving->places.incomplete;
	uint64_t ino = place->object->key.first;
	struct fate *fate = place->object->fate;

	if (!fate->is_begun && fate->has_bytes) {
		bool is_nameless = place->parent == folder->parent;
		char *name = name_with_number(is_nameless ? "inode" : place->name, ino, INCOMPLETE_ENDING);
		int err = fate->err ? fate->err : land_as(saving, place->object, folder, name, 0);

		/* A host that has failed may never have made the file. */
		if (err && err != -ENOENT)
			tell_failure(saving, place, "save what is left of it", err);
		if (!err)
			fate->saved_as = xasprintf("%s/%s/%s", folder->parent->name, folder->name, name);
		free(name);
	}
	tell_incomplete(saving, place, fate, fate->saved_as);
}

static void forget_fate(struct object *object)
{
	rows_free(&object->fate->losses);
	free(object->fate->saved_as);
	free(object->fate);
	object->fate = NULL;
}

static void land_file(struct saving *saving, struct place *place)
{
	struct object *object = place->object;

	if (object->fate->mark.ino && !object->fate->is_begun && !object->fate->err)
		object->fate->err = finish_here(saving, object);
	if (is_left_to_backing(object))
		saving->result->backed++;
	else if (!fate_is_whole(object->fate))
		land_incomplete(saving, place);
	else if (object->fate->err)
		tell_failure(saving, place, "save it", object->fate->err);
	else
		land_whole(saving, place);
	object->fate->is_begun = true;
	if (--object->nr_places)
		return;
	if (object->fate->err)
		unlinkat(saving->target.work_fd, work_name(object->key.first).text, 0);
	forget_fate(object);
}

/* One that is lost, or is our own, is made only when something goes into it. */
static void make_directory(struct saving *saving, struct place *place)
{
	const struct object *object = place->object;
	int fd;

	if (object ? object->trust != TRUST_SOUND || catalog_has_gap(&saving->catalog, TABLE_ENTRIES, object->key.first)
		   : !place->parent)
		tell_lost_directory(saving, place);
	if (!object || object->trust == TRUST_NONE || !place->parent)
		return;
	fd = target_enter(&saving->target, place);
	if (fd < 0)
		tell_failure(saving, place, "make the directory", fd);
	else
		saving->result->directories++;
}

static size_t save_round(struct saving *saving, size_t start, struct rows *slices_by_host)
{
	size_t end = begin_round(saving, start, slices_by_host);

	saving->hands->copy(&saving->target, slices_by_host);
	for (size_t host = 0; host < saving->nr_hosts; host++)
		take_results(saving, &slices_by_host[host]);
	for (size_t i = start; i < end && !copy_interrupted; i++) {
		struct place *place = saving->places.all[i];

		if (!place->object || S_ISDIR(place->object->mode))
			make_directory(saving, place);
		else
			land_file(saving, place);
	}
	return end;
}

/* Backwards, so that nothing goes into a directory, or through it, once it has its time and mode. */
static void finish_directories(struct saving *saving)
{
	struct target *target = &saving->target;

	for (size_t i = saving->places.count; i--;) {
		struct place *place = saving->places.all[i];
		const struct object *object = place->object;
		int err;

		if (!object || !S_ISDIR(object->mode) || object->trust != TRUST_SOUND || place->err ||
		    !(place->parent ? place->is_tried : target->top_is_new || target_takes_choice(target, place)))
			continue;
		err = target_finish_dir(target, &saving->catalog, place);
		if (err)
			tell_failure(saving, place, "set all its attributes", err);
	}
}

void save_all(struct saving *saving)
{
	struct rows *slices_by_host = xcalloc(saving->nr_hosts, sizeof(*slices_by_host));

	for (size_t host = 0; host < saving->nr_hosts; host++)
		slices_by_host[host] = ROWS_OF(struct slice);
	places_plan(&saving->catalog, &saving->places);
	target_start(&saving->target, saving->places.top);
	for (size_t done = 0; done < saving->places.count && !copy_interrupted;)
		done = save_round(saving, done, slices_by_host);
	target_end_work(&saving->target);
	finish_directories(saving);
	for (size_t i = 0; i < saving->places.count; i++)
		if (saving->places.all[i]->object && saving->places.all[i]->object->fate)
			forget_fate(saving->places.all[i]->object);
	free(slices_by_host);
}
