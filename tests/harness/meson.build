executable('faultfs', 'faultfs.c',
  c_args: fuse_dep.version().version_compare('>= 3.12') ? ['-DFUSE_USE_VERSION=312'] : [],
  dependencies: [fuse_dep, threads_dep])
