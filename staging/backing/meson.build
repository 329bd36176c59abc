backing_lib = static_library('stagefs-backing',
  'backing.c', 'outside.c',
  dependencies: [staging_dep, sodium_dep])
backing_dep = declare_dependency(link_with: backing_lib, dependencies: [staging_dep])
