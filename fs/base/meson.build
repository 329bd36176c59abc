base_lib = static_library('stagefs-base',
  'cgroup.c',
  'clock.c', 'crash.c', 'filetime.c', 'log.c', 'memory.c', 'mountinfo.c', 'paths.c', 'proc.c', 'table.c', 'text.c',
  'thread.c', 'util.c',
  include_directories: top_inc, dependencies: threads_dep)
base_dep = declare_dependency(link_with: base_lib, include_directories: top_inc, dependencies: threads_dep)
