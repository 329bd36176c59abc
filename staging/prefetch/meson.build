prefetch_lib = static_library('stagefs-prefetch',
  'replication.c', 'fetch.c', 'names.c', 'prefetch.c', 'relay.c', 'replicate.c', 'replica_source.c', 'window.c',
  dependencies: staging_dep)
prefetch_dep = declare_dependency(link_with: prefetch_lib, dependencies: staging_dep)
