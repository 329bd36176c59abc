copy_sources = files(
  'backed.c', 'census.c', 'crew.c', 'examine.c', 'fence.c', 'follow.c', 'inside.c', 'inside_attrs.c',
  'inside_data.c', 'inside_land.c', 'keep.c', 'land.c', 'lane.c', 'large.c', 'ledger.c',
  'links.c', 'loss.c', 'message.c', 'notes.c', 'options.c', 'phases.c', 'piece.c', 'place.c', 'probe.c',
  'scrub.c', 'share.c', 'side.c', 'small.c', 'spool.c', 'walk.c')
