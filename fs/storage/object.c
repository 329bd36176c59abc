#include "fs/storage/object.h"

#include "fs/db/db.h"

int object_share(struct object *object, uint32_t generation)
{
	mutex_lock(&object->mutex);
	mutex_unlock(&object->mutex);
	if (generation < object->generation)
		return -ESTALE;
	object->nr_sharing++;
	return 0;
}

void object_unshare(struct object *object)
{
	if (!--object->nr_sharing)
		waitq_wake_all(&object->unshared);
}

void object_lock(struct object *object)
{
	mutex_lock(&object->mutex);
	while (object->nr_sharing)
		waitq_wait(&object->unshared, NO_DEADLINE);
}

void object_unlock(struct object *object)
{
	mutex_unlock(&object->mutex);
}

int object_fence(struct object *object, uint32_t generation)
{
	struct db_key key = db_key(object->ino, object->disk);
	int err;

	if (generation <= object->generation)
		return generation < object->generation ? -ESTALE : 0;
	err = db_begin(DB_FREES);
	if (err)
		return err;
	db_put(DB_OBJECTS, DB_BYTES(key), DB_BYTES(generation));
	err = db_commit();
	if (!err)
		object->generation = generation;
	return err;
}
