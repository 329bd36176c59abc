proto_lib = static_library('stagefs-proto',
  'lockset.c', 'superblock.c',
  dependencies: net_dep)
proto_dep = declare_dependency(link_with: proto_lib, dependencies: net_dep)
