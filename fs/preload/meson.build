# The library enters programs that were built without a sanitizer, so it never has one.
if cc.sizeof('long') == 8 and cc.has_header('gnu/libc-version.h')
  shared_library('stagefs-preload',
    'cached.c', 'descriptors.c', 'grants.c', 'mounts.c', 'offsets.c', 'sizes.c', 'streams.c', 'system.c', 'tallies.c',
    'transfer.c', 'wrap_data.c', 'wrap_mapping.c', 'wrap_numbers.c', 'wrap_sharing.c',
    include_directories: top_inc,
    dependencies: [threads_dep, cc.find_library('dl', required: false)],
    gnu_symbol_visibility: 'hidden',
    link_args: ['-Wl,-z,now'],
    override_options: ['b_sanitize=none', 'b_lto=false'],
    install: true)
endif
