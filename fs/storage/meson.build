storage_lib = static_library('stagefs-storage',
  'disk.c', 'fill.c', 'flush.c', 'gaps.c', 'lend.c', 'load.c', 'lru.c', 'merge.c', 'object.c', 'object_index.c',
  'object_table.c', 'reclaim.c', 'replica.c', 'replica_read.c', 'replica_serve.c', 'replica_write.c', 'server.c',
  'page_cache.c', 'space.c', 'spans.c', 'tamper.c', 'write_error.c',
  dependencies: db_dep)
storage_dep = declare_dependency(link_with: storage_lib, dependencies: db_dep)
