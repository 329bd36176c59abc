data_dep = meta_dep
