xxhash_dep = dependency('libxxhash', version: '>= 0.8')
# Without liburing, a pool of threads does its work.
uring_dep = dependency('liburing', required: false)

# What stagectl, the daemon and its worker process all use.
staging_common_lib = static_library('stagefs-staging-common',
  'common/batch.c', 'common/filter.c', 'common/manifest.c', 'common/path.c', 'common/request.c', 'common/view.c',
  dependencies: [base_dep, xxhash_dep])
staging_common_dep = declare_dependency(link_with: staging_common_lib, dependencies: [base_dep, xxhash_dep])

staging_lib = static_library('stagefs-staging',
  'engine/crew.c', 'engine/examine.c', 'engine/follow.c', 'engine/inside.c', 'engine/inside_data.c', 'engine/land.c',
  'engine/lane.c', 'engine/large.c', 'engine/ledger.c', 'engine/links.c', 'engine/message.c', 'engine/notes.c',
  'engine/options.c', 'engine/phases.c', 'engine/piece.c', 'engine/place.c', 'engine/probe.c', 'engine/share.c',
  'engine/side.c', 'engine/small.c', 'engine/spool.c', 'engine/walk.c',
  'leader/commands.c', 'leader/history.c', 'leader/owed.c', 'leader/run.c', 'leader/serve.c', 'leader/transfer.c',
  'worker/blocks.c', 'worker/dirs.c', 'worker/diskio.c', 'worker/files.c', 'worker/flush.c', 'worker/main.c',
  'worker/mounts.c', 'worker/names.c',
  c_args: uring_dep.found() ? ['-DHAVE_LIBURING'] : [],
  dependencies: [staging_common_dep, control_dep, data_dep, sodium_dep, uring_dep])
staging_dep = declare_dependency(link_with: staging_lib, dependencies: [staging_common_dep, control_dep, data_dep, uring_dep])

subdir('copies')
subdir('backing')
subdir('rescue')
