meta_lib = static_library('stagefs-meta',
  'append.c', 'attr.c', 'backing.c', 'evict.c', 'growth.c', 'load.c',
  'chunkmap.c', 'claim.c', 'db.c', 'entry.c', 'file.c', 'inode.c', 'intent.c', 'lease.c',
  'deadlock.c', 'lock.c', 'lockset.c', 'session.c',
  'lookup.c', 'open.c', 'orphan.c', 'pages.c', 'place.c', 'size.c', 'spill.c', 'step.c', 'txn.c', 'xattr.c',
  'dbfile.c', 'dbmap.c', 'journal.c', 'refuge.c', 'sync.c',
  dependencies: [net_dep, lmdb_dep])
meta_dep = declare_dependency(link_with: meta_lib, dependencies: [net_dep, lmdb_dep])
