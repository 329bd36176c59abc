/* Answers questions about the names that this node holds. */
#ifndef STAGEFS_META_NAMES_LOOKUP_H
#define STAGEFS_META_NAMES_LOOKUP_H

void lookup_serve(void);

#endif
