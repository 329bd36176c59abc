# stagectl finds this folder beside itself in a build, and in share/stagefs once installed.
configure_file(input: 'srun', output: 'srun', copy: true, install_dir: 'share/stagefs/stagefs-shim',
  install_mode: 'rwxr-xr-x')
subdir('remote')
