rescue_deps = [fsck_dep, launch_dep, mirror_dep, posix_dep]
rescue_lib = static_library('stagefs-rescue',
  'agent.c', 'catalog.c', 'choose.c', 'content.c', 'copy.c', 'dump.c', 'evidence.c', 'lineage.c', 'tree.c', 'problem.c',
  'remote.c', 'rows.c', 'run.c', 'save.c', 'shards.c', 'stores.c', 'target.c', 'unflushed.c',
  dependencies: rescue_deps)
rescue_dep = declare_dependency(link_with: rescue_lib, dependencies: rescue_deps)
