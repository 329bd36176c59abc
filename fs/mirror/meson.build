mirror_lib = static_library('stagefs-mirror',
  'second.c',
  dependencies: [fsck_dep, storage_dep])
mirror_dep = declare_dependency(link_with: mirror_lib, dependencies: [fsck_dep, storage_dep])
