rescue_dep = declare_dependency()
