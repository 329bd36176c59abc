# Reads a store's files without a daemon.
fsck_lib = static_library('stagefs-fsck',
  'btree.c', 'record.c', 'replay.c', 'scan.c', 'seal.c', 'sums.c',
  dependencies: [db_dep, xxhash_dep])
fsck_dep = declare_dependency(link_with: fsck_lib, dependencies: [db_dep, xxhash_dep])
