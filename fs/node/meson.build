node_lib = static_library('stagefs-node',
  'identity.c', 'node.c', 'object_check.c', 'store.c', 'strays.c',
  dependencies: [client_dep, fsck_dep, meta_dep, mirror_dep, storage_dep])
node_dep = declare_dependency(link_with: node_lib, dependencies: [client_dep, fsck_dep, meta_dep, mirror_dep, storage_dep])
