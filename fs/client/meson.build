client_lib = static_library('stagefs-client',
  'acl.c', 'answers.c', 'attrs.c', 'backing_readahead.c', 'borrowers.c', 'cache.c', 'caller.c', 'client.c', 'crowd.c',
  'demand.c', 'epochs.c', 'fill.c', 'grant.c', 'growth.c', 'handle.c', 'leased_open.c', 'listing.c', 'locate.c',
  'lock.c', 'lookup.c', 'map.c', 'mapping.c', 'named.c', 'names.c', 'note.c', 'open_file.c', 'pages.c', 'parcel.c',
  'read.c', 'readahead.c', 'relay.c', 'reread.c', 'revoke.c', 'room.c', 'secure.c', 'session.c', 'space.c', 'spread.c',
  'stride.c', 'tallies.c', 'term.c', 'twins.c', 'txn.c', 'walk.c', 'write.c',
  dependencies: proto_dep)
client_dep = declare_dependency(link_with: client_lib, dependencies: proto_dep)
