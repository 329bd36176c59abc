# Without liburing 2.0, which RHEL 8 lacks, a pool of threads does its work.
uring_dep = dependency('liburing', version: '>= 2.0', required: get_option('uring'))

# What stagectl, the daemon and its worker process all use.
staging_common_lib = static_library('stagefs-staging-common',
  'common/batch.c', 'common/filter.c', 'common/channels.c', 'common/manifest.c', 'common/path.c', 'common/request.c', 'common/view.c',
  dependencies: [base_dep, xxhash_dep])
staging_common_dep = declare_dependency(link_with: staging_common_lib, dependencies: [base_dep, xxhash_dep])

subdir('posix')
subdir('copy')
subdir('transfer')

staging_lib = static_library('stagefs-staging', copy_sources, transfer_sources,
  'worker/block_io.c', 'worker/dir_ops.c', 'worker/file_ops.c', 'worker/syncfs.c', 'worker/main.c',
  'worker/anchor.c', 'worker/nsop_attrs.c', 'worker/nsop_data.c', 'worker/nsop_run.c', 'worker/mounts.c',
  'worker/commit.c', 'worker/retract.c',
  dependencies: [posix_dep, control_dep, node_dep])
staging_dep = declare_dependency(link_with: staging_lib, dependencies: [posix_dep, control_dep, node_dep])

subdir('prefetch')
subdir('writeback')
subdir('rescue')
