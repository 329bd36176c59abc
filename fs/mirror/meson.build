mirror_lib = static_library('stagefs-mirror',
  'catch_up.c', 'editions.c', 'link.c', 'mirror.c', 'pieces.c', 'restore.c', 'second.c', 'second_data.c',
  'second_names.c', 'ship.c', 'ship_data.c', 'stand_in_data.c', 'standing.c',
  dependencies: [fsck_dep, storage_dep])
mirror_dep = declare_dependency(link_with: mirror_lib, dependencies: [fsck_dep, storage_dep])
