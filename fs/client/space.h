/* The job's space as a whole: vfs_space(). */
#ifndef STAGEFS_CLIENT_SPACE_H
#define STAGEFS_CLIENT_SPACE_H

void job_space_serve(void);

#endif
