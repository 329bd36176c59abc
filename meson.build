project('stagefs', 'c',
  version: '0.4.0',
  license: 'BSD-3-Clause',
  meson_version: '>= 0.56',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized'])

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-DSTAGEFS_VERSION="@0@"'.format(meson.project_version()),
  cc.get_supported_arguments('-Wshadow', '-Wstrict-prototypes', '-Wmissing-prototypes', '-Wvla'),
  language: 'c')

# Tables here leave their last fields zero, and build paths from macros, on purpose.
if cc.get_id() == 'clang'
  add_project_arguments(cc.get_supported_arguments('-Wno-missing-field-initializers', '-Wno-string-concatenation'),
    language: 'c')
endif

# Headers are named from the top of the tree: "fs/base/log.h".
top_inc = include_directories('.')

threads_dep = dependency('threads')
fuse_dep = dependency('fuse3', version: '>= 3.3')
lmdb_dep = dependency('lmdb')
sodium_dep = dependency('libsodium')
jansson_dep = dependency('jansson')
xxhash_dep = dependency('libxxhash', version: '>= 0.8')

subdir('fs')
subdir('staging')
subdir('tools')
subdir('bench')
subdir('tools/packaging')
subdir('tests')
