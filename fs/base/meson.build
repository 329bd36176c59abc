base_lib = static_library('stagefs-base', 'log.c', 'table.c', 'util.c',
  include_directories: top_inc, dependencies: threads_dep)
base_dep = declare_dependency(link_with: base_lib, include_directories: top_inc, dependencies: threads_dep)
