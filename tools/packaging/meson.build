# What is installed beside the programs: man pages, completion, a module file, scripts and the manual.
share_dir = get_option('datadir') / 'stagefs'
doc_dir = get_option('datadir') / 'doc' / 'stagefs'

documented = {'stagectl': stagectl, 'stagefsd': stagefsd}
if is_variable('stagebench')
  documented += {'stagebench': stagebench}
endif
if is_variable('stagecompare')
  documented += {'stagecompare': stagecompare}
endif

# The pages come from --help, which a cross build cannot run.
man_python = find_program('python3', native: true, required: false)
foreach name, program : documented
  if man_python.found() and not meson.is_cross_build()
    custom_target(name + '.1',
      input: ['manpage.py', 'man' / name + '.roff'],
      output: name + '.1',
      command: [man_python, '@INPUT0@', program, '@INPUT1@', meson.project_version(), '@OUTPUT@'],
      install: true,
      install_dir: get_option('mandir') / 'man1')
  endif
  install_data('stagefs.bash', rename: name, install_dir: get_option('datadir') / 'bash-completion' / 'completions')
endforeach

module_dir = get_option('datadir') / 'modulefiles' / 'stagefs'
module_up = []
foreach part : module_dir.split('/')
  module_up += '..'
endforeach
configure_file(input: 'modulefile.in', output: meson.project_version(), install_dir: module_dir,
  configuration: {'VERSION': meson.project_version(), 'UP': '/'.join(module_up), 'BINDIR': get_option('bindir'),
    'MANDIR': get_option('mandir')})

install_data('../slurm/prolog', '../slurm/epilog', install_dir: share_dir / 'slurm', install_mode: 'rwxr-xr-x')
install_data('../slurm/common.sh', install_dir: share_dir / 'slurm')
install_subdir('../examples', install_dir: share_dir)
install_subdir('../../docs', install_dir: doc_dir)
install_data('../../CHANGELOG.md', '../../LICENSE', '../../README.md', install_dir: doc_dir)
