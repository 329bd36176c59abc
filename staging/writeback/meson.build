writeback_lib = static_library('stagefs-writeback',
  'backing.c', 'outside.c',
  'acts.c', 'acts_follow.c', 'acts_pack.c', 'audit.c', 'changes.c', 'changes_ask.c', 'changes_collect.c', 'changes_serve.c',
  'demand.c', 'dirs.c',
  'excluded.c', 'files.c', 'holds.c', 'import.c', 'import_list.c', 'keeper.c', 'locate.c', 'modes.c', 'news.c', 'removals.c',
  'round.c', 'scope.c', 'shadow.c', 'shadow_paths.c', 'survey.c', 'survey_judge.c', 'turns.c', 'writes.c',
  'content.c', 'content_calls.c', 'content_large.c', 'content_piece.c', 'content_small.c', 'fetch.c',
  dependencies: [staging_dep, sodium_dep])
writeback_dep = declare_dependency(link_with: writeback_lib, dependencies: [staging_dep])
