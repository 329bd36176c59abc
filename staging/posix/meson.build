posix_lib = static_library('stagefs-posix',
  'acl.c', 'attrs.c', 'compare.c', 'create.c', 'dir.c', 'diskio.c', 'fstype.c', 'held.c', 'permissions.c', 'replace.c',
  'stamp.c', 'temp.c',
  c_args: uring_dep.found() ? ['-DHAVE_LIBURING'] : [],
  dependencies: [staging_common_dep, sodium_dep, threads_dep, uring_dep])
posix_dep = declare_dependency(link_with: posix_lib, dependencies: [staging_common_dep, sodium_dep, threads_dep, uring_dep])
