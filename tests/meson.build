# Unit tests: one cmocka program a row. Everything else here is for pytest; see docs/internals/testing.md.
cmocka_dep = dependency('cmocka', required: get_option('tests'))

if cmocka_dep.found()
  peers_dep = declare_dependency(sources: files('unit/peers.c'))
  # 'NAME': [DEPENDENCIES] builds and runs unit/test_NAME.c.
  unit_tests = {
    'cgroup': [base_dep],
    'counters': [cluster_dep, declare_dependency(link_args: '-Wl,--wrap=monotonic_ns')],
    'editions': [mirror_dep],
    'grace': [proto_dep, peers_dep, declare_dependency(sources: files('../fs/fuse/grace.c'))],
    'hosts': [cluster_dep],
    'intent': [meta_dep, peers_dep],
    'json': [control_common_dep],
    'lease': [meta_dep, peers_dep],
    'loop': [proto_dep, peers_dep, declare_dependency(sources: files('../fs/fuse/outbox.c'))],
    'map': [client_dep],
    'rpc': [proto_dep, peers_dep],
    'settings': [cluster_dep],
    'staging': [staging_common_dep],
  }

  foreach name, dependencies : unit_tests
    program = executable('test_' + name, 'unit/test_' + name + '.c',
      include_directories: top_inc,
      dependencies: [cmocka_dep] + dependencies)
    test(name, program, timeout: 60)
  endforeach
endif

subdir('harness')
subdir('tools/report')
subdir('fuzz')
