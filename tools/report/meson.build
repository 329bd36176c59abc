# The page goes into the program, which then needs no file beside it.
report_page = custom_target('report_page.c',
  input: 'page.html', output: 'report_page.c', capture: true,
  command: ['sh', '-c',
    'echo "const unsigned char report_page[] = {" && od -An -v -tu1 "$0" | sed "s/[0-9][0-9]*/&,/g" && echo "0 };"',
    '@INPUT@'])
report_lib = static_library('stagefs-report', 'advice.c', 'model.c', 'page.c', 'text.c', report_page,
  dependencies: control_common_dep)
report_dep = declare_dependency(link_with: report_lib, dependencies: control_common_dep)
