writeback_lib = static_library('stagefs-writeback',
  'adopt.c', 'audit.c', 'backing.c', 'backing_index.c', 'backing_io.c', 'backing_paths.c', 'backing_read.c',
  'changelog.c', 'changelog_client.c', 'changelog_server.c', 'changelog_snapshot.c', 'commit_dirs.c', 'commit_file.c',
  'commit_order.c', 'compare.c', 'content.c', 'copy_large.c', 'copy_piece.c', 'copy_small.c', 'dirty_classify.c',
  'dirty_collect.c', 'excluded.c', 'flush_request.c', 'flusher.c', 'import.c', 'import_list.c', 'in_place.c',
  'leftovers.c', 'locate.c', 'log_backups.c', 'logs.c', 'oplog.c', 'oplog_apply.c', 'oplog_pack.c', 'owner_access.c',
  'pass.c', 'refresh.c', 'removals.c', 'report.c', 'scope.c', 'temp_file.c', 'temp_writes.c', 'watch.c',
  'watch_budget.c', 'writer_hold.c',
  dependencies: [staging_dep, sodium_dep])
writeback_dep = declare_dependency(link_with: writeback_lib, dependencies: [staging_dep])
