mount_args = []
foreach op, macro : {'lseek': 'HAVE_FUSE_LSEEK', 'copy_file_range': 'HAVE_FUSE_COPY'}
  if cc.has_member('struct fuse_lowlevel_ops', op, dependencies: fuse_dep,
      prefix: '#define FUSE_USE_VERSION 31\n#include <fuse_lowlevel.h>')
    mount_args += '-D' + macro
  endif
endforeach

mount_lib = static_library('stagefs-fuse',
  'alias.c', 'device.c', 'file_table.c', 'inode_table.c', 'interrupt.c', 'isize.c', 'maps.c', 'mount.c', 'notifier.c',
  'notify.c', 'ops_attrs.c', 'ops_files.c', 'ops_locks.c', 'ops_names.c', 'passthrough.c', 'writers.c',
  c_args: mount_args, dependencies: [node_dep, fuse_dep])
mount_dep = declare_dependency(link_with: mount_lib, dependencies: [node_dep, fuse_dep])
