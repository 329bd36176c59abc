mount_deps = [node_dep, fuse_dep, declare_dependency(compile_args: '-DFUSE_USE_VERSION=31')]
mount_lib = static_library('stagefs-fuse',
  'acls.c', 'alias.c', 'arrival.c', 'device.c', 'dispatch.c', 'file_table.c', 'grace.c', 'inode_table.c', 'interrupt.c',
  'isize.c', 'kept_pages.c', 'maps.c', 'mount.c', 'notifier.c', 'notify.c', 'ops_attrs.c', 'ops_files.c',
  'ops_locks.c', 'ops_names.c', 'outbox.c', 'own_ids.c', 'padding.c', 'passthrough.c', 'true_ids.c', 'watchdog.c',
  'writers.c',
  dependencies: mount_deps)
mount_dep = declare_dependency(link_with: mount_lib, dependencies: mount_deps)
