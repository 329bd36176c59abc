backing_lib = static_library('stagefs-backing',
  'backing.c', 'outside.c',
  'content.c', 'content_large.c', 'content_piece.c', 'content_small.c', 'fetch.c',
  dependencies: [staging_dep, sodium_dep])
backing_dep = declare_dependency(link_with: backing_lib, dependencies: [staging_dep])
