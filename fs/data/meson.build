data_lib = static_library('stagefs-data',
  'caller.c', 'growth.c', 'load.c', 'lookahead.c', 'recency.c', 'room.c',
  'attrs.c', 'cache.c', 'copies.c', 'copy_home.c', 'copy_read.c', 'copy_write.c',
  'disk.c', 'fill.c', 'find.c', 'flaw.c', 'grant.c', 'handle.c', 'identity.c', 'locate.c',
  'map.c', 'mapping.c', 'merge.c', 'names.c', 'owner.c', 'part.c', 'read.c', 'revoke.c', 'roster.c', 'session.c',
  'space.c', 'spans.c', 'store.c', 'strays.c', 'stream.c', 'tamper.c', 'twins.c', 'vfs.c', 'write.c',
  dependencies: [meta_dep, store_dep])
data_dep = declare_dependency(link_with: data_lib, dependencies: [meta_dep, store_dep])
