mount_dep = data_dep
