job_lib = static_library('stagefs-job', 'job.c', dependencies: base_dep)
job_dep = declare_dependency(link_with: job_lib, dependencies: base_dep)
