cluster_lib = static_library('stagefs-cluster',
  'address.c', 'batch.c', 'counters.c', 'hosts.c', 'inputs.c', 'job.c', 'launcher.c', 'options.c', 'tree.c',
  dependencies: base_dep)
cluster_dep = declare_dependency(link_with: cluster_lib, dependencies: base_dep)
