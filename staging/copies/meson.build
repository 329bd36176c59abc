copies_dep = declare_dependency()
