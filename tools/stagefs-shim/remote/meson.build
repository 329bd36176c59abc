# A folder of its own, so that a script finds no srun where there is only ssh.
configure_file(input: 'ssh', output: 'ssh', copy: true, install_dir: 'share/stagefs/stagefs-shim/remote',
  install_mode: 'rwxr-xr-x')
