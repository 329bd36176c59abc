net_sources = ['broadcast.c', 'cipher.c', 'funnel.c', 'gate.c', 'handshake.c', 'multicast.c', 'peer.c', 'quota.c', 'rpc.c',
  'stream.c', 'tcp.c']
net_deps = [cluster_dep, loop_dep, sodium_dep, dependency('libcrypto', version: '>= 1.1.1')]

# Only libfabric's headers are used here: the library is loaded when a job asks for it.
fabric_dep = dependency('libfabric', version: '>= 1.9', required: get_option('fabric'))
if fabric_dep.found()
  net_sources += ['endpoint.c', 'fabric.c', 'provider.c', 'region.c']
  net_deps += [fabric_dep.partial_dependency(compile_args: true, includes: true), cc.find_library('dl', required: false)]
else
  net_sources += 'no_fabric.c'
endif

net_lib = static_library('stagefs-net', net_sources, dependencies: net_deps)
net_dep = declare_dependency(link_with: net_lib, dependencies: net_deps)
