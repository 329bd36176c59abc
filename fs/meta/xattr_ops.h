/* Answers requests about extended attributes. */
#ifndef STAGEFS_META_XATTR_OPS_H
#define STAGEFS_META_XATTR_OPS_H

void xattr_serve(void);

#endif
