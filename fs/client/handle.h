/* Opening, flushing and closing files. */
#ifndef STAGEFS_CLIENT_HANDLE_H
#define STAGEFS_CLIENT_HANDLE_H

void handle_serve(void);

#endif
