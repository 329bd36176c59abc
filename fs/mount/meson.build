mount_args = []
foreach op, macro : {'lseek': 'HAVE_FUSE_LSEEK', 'copy_file_range': 'HAVE_FUSE_COPY'}
  if cc.has_member('struct fuse_lowlevel_ops', op, dependencies: fuse_dep,
      prefix: '#define FUSE_USE_VERSION 31\n#include <fuse_lowlevel.h>')
    mount_args += '-D' + macro
  endif
endforeach

mount_lib = static_library('stagefs-mount',
  'alias.c', 'device.c', 'isize.c', 'killable.c', 'known.c', 'maps.c', 'mount.c', 'notifier.c', 'notify.c',
  'opened.c', 'ops_attrs.c', 'ops_files.c',
  'ops_locks.c', 'ops_names.c', 'passthrough.c', 'writers.c',
  c_args: mount_args, dependencies: [data_dep, fuse_dep])
mount_dep = declare_dependency(link_with: mount_lib, dependencies: [data_dep, fuse_dep])
