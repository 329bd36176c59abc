copies_lib = static_library('stagefs-copies',
  'copies.c', 'fetch.c', 'names.c', 'prefetch.c', 'relay.c', 'replicate.c', 'source.c', 'window.c',
  dependencies: staging_dep)
copies_dep = declare_dependency(link_with: copies_lib, dependencies: staging_dep)
