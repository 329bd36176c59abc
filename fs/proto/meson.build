proto_lib = static_library('stagefs-proto',
  'acl.c', 'backing.c', 'exclusions.c', 'local.c', 'lockset.c', 'names.c', 'protocol.c', 'reclaim.c', 'replicas.c',
  'shards.c', 'superblock.c',
  dependencies: net_dep)
proto_dep = declare_dependency(link_with: proto_lib, dependencies: net_dep)
