posix_lib = static_library('stagefs-posix',
  'compare.c', 'dir.c', 'diskio.c', 'fstype.c', 'replace.c', 'stamp.c', 'temp.c',
  c_args: uring_dep.found() ? ['-DHAVE_LIBURING'] : [],
  dependencies: [staging_common_dep, sodium_dep, threads_dep, uring_dep])
posix_dep = declare_dependency(link_with: posix_lib, dependencies: [staging_common_dep, sodium_dep, threads_dep, uring_dep])
