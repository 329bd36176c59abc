#include "fs/proto/local.h"

#include <sys/stat.h>

const struct local_client *local_client;

bool grant_identify(int fd, struct grant_file *file)
{
	struct stat st;

	if (fstat(fd, &st))
		return false;
	file->dev = st.st_dev;
	file->ino = st.st_ino;
	return true;
}
