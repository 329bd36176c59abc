# Reads a store's files without a daemon. Of fs/meta it uses only the headers, for what is stored.
store_lib = static_library('stagefs-store', 'btree.c', 'label.c', 'record.c', 'scan.c', 'seal.c',
  dependencies: [base_dep, sodium_dep, lmdb_dep.partial_dependency(compile_args: true)])
store_dep = declare_dependency(link_with: store_lib, dependencies: [base_dep, sodium_dep])
