# stagebench needs MPI and a parallel HDF5 that was built with that MPI. Nothing else in the tree does.

# One row for each workload: its name, and its files in workloads/.
bench_workloads = [
  ['ior', ['ior.c', 'ior_api.c', 'ior_deck.c']],
  ['mdtest', ['mdtest.c']],
  ['athena', ['athena.c', 'athena_athdf.c', 'athena_rst.c']],
  ['nicam', ['nicam.c']],
  ['r2d2', ['r2d2.c']],
  ['argot', ['argot.c']],
  ['dl', ['dl.c']],
]

if get_option('bench').disabled()
  subdir_done()
endif

# Debian has an HDF5 for each MPI, whose pkg-config file brings that MPI along; mpicc may belong to either.
bench_deps = []
foreach flavour : ['mpich', 'openmpi']
  if bench_deps.length() == 0 and get_option('mpi') in ['auto', flavour]
    bench_hdf5 = dependency('hdf5-' + flavour, method: 'pkg-config', required: false, include_type: 'system')
    if bench_hdf5.found()
      bench_deps = [bench_hdf5]
    endif
  endif
endforeach

# Elsewhere, take what the environment offers, and make sure that the two belong together.
if bench_deps.length() == 0 and get_option('mpi') in ['auto', 'system']
  bench_found = []
  bench_compile = []
  bench_link = []
  bench_hdf5 = dependency('hdf5', language: 'c', required: false, include_type: 'system')
  if bench_hdf5.found() # a compiler wrapper may supply it unseen
    bench_found += bench_hdf5
  endif
  # meson's own search prefers an installed Open MPI to the module that the user loaded, so ask the wrapper.
  bench_mpicc = find_program('mpicc', required: false)
  if bench_mpicc.found() and not cc.has_function('MPI_Init', prefix: '#include <mpi.h>')
    bench_first = true
    foreach word : run_command(bench_mpicc, '-show', check: false).stdout().split()
      bench_word = ''.join(word.split('"'))
      if bench_word.startswith('-I') or bench_word.startswith('-D')
        bench_compile += bench_word
      elif not bench_first # that is the compiler's name
        bench_link += bench_word
      endif
      bench_first = false
    endforeach
  endif
  bench_probe = '''
    #define _GNU_SOURCE
    #include <hdf5.h>
    #include <link.h>
    #include <string.h>
    static int count(struct dl_phdr_info *library, size_t size, void *mpis)
    {
      *(int *)mpis += strstr(library->dlpi_name, "/libmpi.so") || strstr(library->dlpi_name, "/libmpich.so");
      return 0;
    }
    int main(int argc, char **argv)
    {
      int mpis = 0;
      if (argc > 1)
        return MPI_Init(0, 0) + H5Pset_fapl_mpio(0, MPI_COMM_WORLD, MPI_INFO_NULL);
      dl_iterate_phdr(count, &mpis);
      return mpis > 1 ? 3 : 0;
    }'''
  bench_with = {'dependencies': bench_found, 'args': bench_compile + bench_link}
  if cc.links(bench_probe, kwargs: bench_with, name: 'MPI with parallel HDF5')
    bench_deps = bench_found + [declare_dependency(compile_args: bench_compile, link_args: bench_link)]
    if meson.can_run_host_binaries()
      bench_result = cc.run(bench_probe, kwargs: bench_with, name: 'HDF5 uses the same MPI')
      if bench_result.compiled() and bench_result.returncode() == 3
        bench_deps = []
      endif
    endif
  endif
endif

if bench_deps.length() == 0
  bench_problem = ('stagebench needs MPI and a parallel HDF5 built with it: install libhdf5-mpich-dev, '
    + 'or load modules of the two that match')
  if get_option('bench').enabled()
    error(bench_problem)
  endif
  message(bench_problem + '; building without it')
  subdir_done()
endif

bench_sources = files(
  'stagebench/core/app.c', 'stagebench/core/files.c', 'stagebench/core/h5.c', 'stagebench/core/io.c',
  'stagebench/core/options.c', 'stagebench/core/pattern.c', 'stagebench/core/report.c', 'stagebench/core/results.c',
  'stagebench/core/run.c', 'stagebench/main.c',)
bench_rows = ''
foreach row : bench_workloads
  bench_rows += 'X(@0@)'.format(row[0])
  foreach name : row[1]
    bench_sources += files('stagebench/workloads' / name)
  endforeach
endforeach

stagebench = executable('stagebench', bench_sources,
  c_args: '-DWORKLOADS=' + bench_rows,
  include_directories: top_inc,
  dependencies: [bench_deps, threads_dep],
  install: true)

# stagecompare is packed into one file, so that it works from any prefix with no module path.
bench_python = find_program('python3', required: get_option('bench'))
if bench_python.found()
  stagecompare = custom_target('stagecompare',
    input: files('compare/__init__.py', 'compare/chart.py', 'compare/cli.py', 'compare/runner.py', 'compare/table.py'),
    output: 'stagecompare',
    command: [bench_python, files('pack.py'), meson.project_version(), '@OUTPUT@', '@INPUT@'],
    install: true,
    install_dir: get_option('bindir'),
    install_mode: 'rwxr-xr-x')
endif
