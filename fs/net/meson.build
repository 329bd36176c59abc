net_lib = static_library('stagefs-net', 'handshake.c', 'rpc.c', 'tcp.c', dependencies: [job_dep, sodium_dep])
net_dep = declare_dependency(link_with: net_lib, dependencies: [job_dep, sodium_dep])
