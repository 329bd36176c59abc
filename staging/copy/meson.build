copy_sources = files(
  'backed.c', 'inode_scan.c', 'wait_group.c', 'examine.c', 'fence.c', 'follow.c', 'mount_ops.c', 'mount_attrs.c',
  'mount_data.c', 'mount_replace.c', 'keep.c', 'commit.c', 'channel.c', 'large.c', 'sync_state.c',
  'join.c', 'links.c', 'loss.c', 'message.c', 'notes.c', 'options.c', 'phases.c', 'piece.c', 'place.c', 'probe.c',
  'remains.c', 'remove_temps.c', 'displaced.c', 'real_place.c', 'mover.c', 'dispatch.c', 'small.c', 'spool.c', 'walk.c')
