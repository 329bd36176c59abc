store_lib = static_library('stagefs-store', 'label.c', dependencies: [base_dep, sodium_dep])
store_dep = declare_dependency(link_with: store_lib, dependencies: [base_dep, sodium_dep])
