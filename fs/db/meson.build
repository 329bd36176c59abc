db_lib = static_library('stagefs-db',
  'db.c', 'dbfile.c', 'dbmap.c', 'fallback.c', 'journal.c', 'journal_file.c',
  dependencies: [proto_dep, lmdb_dep])
db_dep = declare_dependency(link_with: db_lib, dependencies: [proto_dep, lmdb_dep])
