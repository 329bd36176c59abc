engine_sources = files(
  'crew.c', 'examine.c', 'follow.c', 'inside.c', 'inside_data.c', 'land.c', 'lane.c', 'large.c', 'ledger.c', 'links.c',
  'message.c', 'notes.c', 'options.c', 'phases.c', 'piece.c', 'place.c', 'probe.c', 'share.c', 'side.c', 'small.c',
  'spool.c', 'walk.c')
