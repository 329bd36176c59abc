backing_lib = static_library('stagefs-backing',
  'backing.c', 'outside.c',
  'acts.c', 'changes.c', 'changes_ask.c', 'dirs.c', 'files.c', 'import.c', 'keeper.c', 'locate.c', 'news.c',
  'removals.c', 'round.c', 'shadow.c', 'survey.c', 'survey_judge.c', 'turns.c', 'writes.c',
  '../worker/deed_attrs.c', '../worker/deeds.c',
  'content.c', 'content_large.c', 'content_piece.c', 'content_small.c', 'fetch.c',
  dependencies: [staging_dep, sodium_dep])
backing_dep = declare_dependency(link_with: backing_lib, dependencies: [staging_dep])
