base_lib = static_library('stagefs-base',
  'buffer.c', 'clock.c', 'context.c', 'counters.c', 'crash.c', 'events.c', 'expiry.c', 'filetime.c',
  'log.c', 'loop.c', 'proc.c', 'shortage.c', 'table.c', 'thread.c', 'util.c', 'wait.c',
  include_directories: top_inc, dependencies: threads_dep)
base_dep = declare_dependency(link_with: base_lib, include_directories: top_inc, dependencies: threads_dep)
