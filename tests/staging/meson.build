executable('faultfs', 'faultfs.c', dependencies: [fuse_dep, threads_dep])
