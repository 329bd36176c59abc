launch_lib = static_library('stagefs-launch', 'hub.c', 'link.c', 'spawner.c', 'tree.c', dependencies: control_common_dep)
launch_dep = declare_dependency(link_with: launch_lib, dependencies: control_common_dep)
