executable('render', 'render.c', dependencies: report_dep)
