mirror_lib = static_library('stagefs-mirror',
  'editions.c', 'link.c', 'mirror.c', 'second.c', 'second_names.c', 'ship.c',
  dependencies: [fsck_dep, storage_dep])
mirror_dep = declare_dependency(link_with: mirror_lib, dependencies: [fsck_dep, storage_dep])
