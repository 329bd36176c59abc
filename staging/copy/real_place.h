/* Where a path lies in its file system: the same through every mount of that, bind mounts too. */
#ifndef STAGEFS_STAGING_COPY_REAL_PLACE_H
#define STAGEFS_STAGING_COPY_REAL_PLACE_H

/* A made-up path, good only for comparing with others. `path` has no link in it. The caller frees the result. */
char *real_place_of(const char *path);

#endif
