meta_dep = net_dep
