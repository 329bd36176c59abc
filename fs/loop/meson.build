loop_lib = static_library('stagefs-loop',
  'buffer.c', 'context.c', 'events.c', 'expiry.c', 'fiber.c', 'shortage.c', 'wait.c',
  dependencies: base_dep)
loop_dep = declare_dependency(link_with: loop_lib, dependencies: base_dep)
