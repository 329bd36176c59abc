job_lib = static_library('stagefs-job',
  'address.c', 'batch.c', 'hosts.c', 'job.c', 'launcher.c', 'options.c', 'paths.c', 'ranks.c', 'text.c',
  dependencies: base_dep)
job_dep = declare_dependency(link_with: job_lib, dependencies: base_dep)
