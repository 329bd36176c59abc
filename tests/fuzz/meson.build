# The fuzzers, in a build that tests/fuzz/run has configured. Each is NAME.c here, with a folder in seeds/.
if get_option('c_args').contains('-fsanitize=fuzzer-no-link')
  fuzzers = []
  foreach name, dependencies : {
    'handshake': [net_dep],
    'hosts': [cluster_dep],
    'manifests': [staging_common_dep],
    'stores': [fsck_dep, lmdb_dep],
    'stream': [net_dep],
    'values': [cluster_dep, cc.find_library('m')],
  }
    fuzzers += executable(name, name + '.c',
      include_directories: top_inc, dependencies: dependencies, link_args: '-fsanitize=fuzzer')
  endforeach

  # These have all of stagefsd's code. Of the two main()s, libFuzzer's comes first.
  foreach name : ['control', 'messages', 'rebuild']
    fuzzers += executable(name, name + '.c', 'daemon.c',
      objects: stagefsd.extract_all_objects(recursive: false),
      dependencies: [control_dep, launch_dep, mount_dep, staging_dep, prefetch_dep, writeback_dep, rescue_dep],
      link_args: ['-fsanitize=fuzzer', '-Wl,--allow-multiple-definition,--wrap=posix_spawn,--wrap=connect'])
  endforeach
  alias_target('fuzzers', fuzzers)
endif
