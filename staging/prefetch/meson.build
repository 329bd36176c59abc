prefetch_lib = static_library('stagefs-prefetch',
  'copies.c', 'fetch.c', 'names.c', 'prefetch.c', 'relay.c', 'replicate.c', 'source.c', 'window.c',
  dependencies: staging_dep)
prefetch_dep = declare_dependency(link_with: prefetch_lib, dependencies: staging_dep)
