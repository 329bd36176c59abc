# What both sides use; then the daemon's side, and stagectl's, which needs nothing of the file system.
control_common_deps = [cluster_dep, jansson_dep, sodium_dep]
control_common_lib = static_library('stagefs-control-common',
  'gather.c', 'json.c', 'lines.c', 'medium.c', 'mounts.c', 'names.c', 'namespace.c', 'neighbour.c', 'ranks.c',
  'record.c', 'sealed.c', 'startup.c', 'tunnel.c',
  dependencies: control_common_deps)
control_common_dep = declare_dependency(link_with: control_common_lib, dependencies: control_common_deps)

control_lib = static_library('stagefs-control', 'ask.c', 'server.c', dependencies: [control_common_dep, proto_dep])
control_dep = declare_dependency(link_with: control_lib, dependencies: [control_common_dep, proto_dep])

control_client_lib = static_library('stagefs-control-client', 'find.c', 'reach.c', 'request.c', 'resolve.c',
  dependencies: control_common_dep)
control_client_dep = declare_dependency(link_with: control_client_lib, dependencies: control_common_dep)
