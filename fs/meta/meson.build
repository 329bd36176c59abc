meta_lib = static_library('stagefs-meta',
  'attr.c', 'backing.c', 'coherence/deadlock.c', 'coherence/growth.c', 'coherence/lease.c', 'coherence/leased_opens.c',
  'coherence/lock.c', 'coherence/pages.c', 'coherence/relayed.c', 'coherence/replica_holders.c', 'coherence/session.c',
  'coherence/term.c', 'dirty_space.c', 'file.c', 'inode.c', 'layout/append.c', 'layout/chunkmap.c', 'layout/claim.c',
  'layout/deal.c', 'layout/disown.c', 'layout/evict.c', 'layout/load.c', 'layout/place.c', 'layout/size.c',
  'layout/spill.c', 'names/entry.c', 'names/intent.c', 'names/lookup.c', 'names/named.c', 'names/orphan.c',
  'names/pending.c', 'names/shard.c', 'names/split.c', 'names/step.c', 'names/tally.c', 'open.c', 'server.c', 'sync.c',
  'xattr.c', 'xattr_acl.c', 'xattr_ops.c',
  dependencies: db_dep)
meta_dep = declare_dependency(link_with: meta_lib, dependencies: db_dep)
