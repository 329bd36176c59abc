stagefsd = executable('stagefsd',
  'stagefsd/backing.c', 'stagefsd/clear.c', 'stagefsd/cpus.c', 'stagefsd/limits.c',
  'stagefsd/kept.c', 'stagefsd/look.c', 'stagefsd/record_copy.c', 'stagefsd/rejoin.c',
  'stagefsd/folder.c', 'stagefsd/main.c', 'stagefsd/node.c', 'stagefsd/places.c',
  'stagefsd/queries.c', 'stagefsd/relay.c', 'stagefsd/start.c', 'stagefsd/stop.c', 'stagefsd/survey.c',
  'stagefsd/ranks.c', 'stagefsd/report.c', 'stagefsd/probe.c',
  c_args: uring_dep.found() ? ['-DHAVE_LIBURING'] : [],
  dependencies: [control_dep, launch_dep, mount_dep, staging_dep, copies_dep, backing_dep, rescue_dep],
  install: true)

subdir('report')

stagectl = executable('stagectl',
  'stagectl/doctor/kernel.c', 'stagectl/doctor/main.c', 'stagectl/doctor/places.c', 'stagectl/doctor/probe.c',
  'stagectl/flush.c', 'stagectl/habits.c', 'stagectl/prefetch.c', 'stagectl/report.c', 'stagectl/rescue.c',
  'stagectl/down.c', 'stagectl/exec.c', 'stagectl/files.c', 'stagectl/main.c', 'stagectl/plan.c',
  'stagectl/status.c', 'stagectl/transfer.c', 'stagectl/transfer_pairs.c', 'stagectl/transfer_wait.c',
  'stagectl/transfer_watch.c', 'stagectl/transfer_words.c',
  'stagectl/up.c', 'stagectl/up_resume.c', 'stagectl/up_steps.c', 'stagectl/plan_kept.c',
  'stagectl/run.c', 'stagectl/run_child.c', 'stagectl/run_command.c', 'stagectl/run_limit.c', 'stagectl/run_try.c',
  'stagectl/run_glob.c', 'stagectl/run_unsaved.c', 'stagectl/run_words.c', 'stagectl/srun.c', 'stagectl/untold.c',
  c_args: ['-DSTAGEFS_LIBDIR="@0@"'.format(get_option('libdir')),
    '-DSTAGEFS_FULL_LIBDIR="@0@"'.format(get_option('prefix') / get_option('libdir'))],
  dependencies: [client_dep, launch_dep, report_dep, rescue_dep, staging_common_dep],
  install: true)

subdir('stagefs-shim')
