net_dep = job_dep
