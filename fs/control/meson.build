# What both sides use; then the daemon's side, and stagectl's, which needs nothing of the file system.
control_common_deps = [job_dep, jansson_dep, sodium_dep]
control_common_lib = static_library('stagefs-control-common',
  'gather.c', 'json.c', 'lines.c', 'medium.c', 'mounts.c', 'names.c', 'record.c', 'sealed.c', 'startup.c', 'tunnel.c',
  dependencies: control_common_deps)
control_common_dep = declare_dependency(link_with: control_common_lib, dependencies: control_common_deps)

control_lib = static_library('stagefs-control', 'server.c', dependencies: [control_common_dep, net_dep])
control_dep = declare_dependency(link_with: control_lib, dependencies: [control_common_dep, net_dep])

client_lib = static_library('stagefs-client', 'find.c', 'place.c', 'reach.c', 'request.c', dependencies: control_common_dep)
client_dep = declare_dependency(link_with: client_lib, dependencies: control_common_dep)
