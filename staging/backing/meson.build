backing_dep = declare_dependency()
