# Reads a store's files without a daemon. Of fs/meta it uses what is stored, and the refuge.
store_lib = static_library('stagefs-store', 'btree.c', 'label.c', 'record.c', 'replay.c', 'scan.c', 'seal.c',
  dependencies: meta_dep)
store_dep = declare_dependency(link_with: store_lib, dependencies: meta_dep)
