stagefsd = executable('stagefsd',
  'stagefsd/backing.c', 'stagefsd/clear.c', 'stagefsd/cpus.c', 'stagefsd/discover.c',
  'stagefsd/find_stores.c', 'stagefsd/folder.c', 'stagefsd/limits.c', 'stagefsd/main.c', 'stagefsd/mount_point.c',
  'stagefsd/mount.c', 'stagefsd/namespace.c', 'stagefsd/old_mount.c', 'stagefsd/outsiders.c',
  'stagefsd/node.c', 'stagefsd/probe.c', 'stagefsd/queries.c', 'stagefsd/ranks.c', 'stagefsd/record_copy.c',
  'stagefsd/rejoin.c', 'stagefsd/relay.c', 'stagefsd/report.c', 'stagefsd/shutdown.c', 'stagefsd/start.c',
  'stagefsd/fence.c', 'stagefsd/fetch.c', 'stagefsd/helper.c', 'stagefsd/lend.c', 'stagefsd/restore.c',
  'stagefsd/stand_in.c', 'stagefsd/stop.c', 'stagefsd/unread.c', 'stagefsd/watch.c',
  c_args: uring_dep.found() ? ['-DHAVE_LIBURING'] : [],
  dependencies: [control_dep, launch_dep, mount_dep, staging_dep, prefetch_dep, writeback_dep, rescue_dep],
  install: true)

# The page goes into the program, which then needs no file beside it.
report_page = custom_target('report_page.c',
  input: 'stagectl/report/page.html', output: 'report_page.c', capture: true,
  command: ['sh', '-c',
    'echo "const unsigned char report_page[] = {" && od -An -v -tu1 "$0" | sed "s/[0-9][0-9]*/&,/g" && echo "0 };"',
    '@INPUT@'])
report_lib = static_library('stagefs-report',
  'stagectl/report/advice.c', 'stagectl/report/model.c', 'stagectl/report/page.c', 'stagectl/report/text.c',
  report_page, dependencies: control_common_dep)
report_dep = declare_dependency(link_with: report_lib, dependencies: control_common_dep)

stagectl = executable('stagectl',
  'stagectl/exec/enter.c', 'stagectl/exec/ssh.c', 'stagectl/exec/streams.c', 'stagectl/job/kept.c',
  'stagectl/run/in_place.c',
  'stagectl/doctor/directories.c', 'stagectl/doctor/kernel.c', 'stagectl/doctor/main.c', 'stagectl/doctor/probe.c',
  'stagectl/exec/exec.c', 'stagectl/exec/srun.c', 'stagectl/job/down.c', 'stagectl/job/files.c', 'stagectl/job/plan.c',
  'stagectl/job/plan_resume.c', 'stagectl/job/status.c', 'stagectl/job/up.c', 'stagectl/job/up_resume.c',
  'stagectl/job/up_restore.c',
  'stagectl/job/up_steps.c', 'stagectl/main.c', 'stagectl/report/report.c', 'stagectl/run/child.c',
  'stagectl/run/command.c', 'stagectl/run/every.c', 'stagectl/run/glob.c', 'stagectl/run/limit.c', 'stagectl/run/options.c',
  'stagectl/run/run.c', 'stagectl/run/try.c', 'stagectl/run/unsaved.c', 'stagectl/transfer/flush.c',
  'stagectl/transfer/lint.c', 'stagectl/transfer/options.c', 'stagectl/transfer/pairs.c',
  'stagectl/transfer/prefetch.c', 'stagectl/transfer/rescue.c', 'stagectl/transfer/transfer.c',
  'stagectl/transfer/unsubmitted.c', 'stagectl/transfer/wait.c', 'stagectl/transfer/watch.c',
  'stagectl/run/hosts.c', 'stagectl/run/loss.c', 'stagectl/run/srun_hosts.c',
  c_args: ['-DSTAGEFS_LIBDIR="@0@"'.format(get_option('libdir')),
    '-DSTAGEFS_FULL_LIBDIR="@0@"'.format(get_option('prefix') / get_option('libdir'))],
  dependencies: [control_client_dep, launch_dep, report_dep, rescue_dep, staging_common_dep],
  install: true)

# Like the preload library, it enters programs that were built without a sanitizer.
shared_library('stagefs-enter', 'stagectl/exec/adopt.c', 'stagectl/exec/ids.c', 'stagectl/exec/static_ranks.c',
  include_directories: top_inc, dependencies: cc.find_library('dl', required: false),
  override_options: ['b_sanitize=none', 'b_lto=false'], install: true)

subdir('stagefs-shim')
