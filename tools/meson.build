stagefsd = executable('stagefsd',
  'stagefsd/clear.c', 'stagefsd/folder.c', 'stagefsd/main.c', 'stagefsd/node.c', 'stagefsd/places.c',
  'stagefsd/queries.c', 'stagefsd/relay.c', 'stagefsd/start.c', 'stagefsd/stop.c', 'stagefsd/survey.c',
  dependencies: [control_dep, mount_dep, staging_dep],
  install: true)

stagectl = executable('stagectl',
  'stagectl/crew.c', 'stagectl/down.c', 'stagectl/files.c', 'stagectl/main.c', 'stagectl/plan.c',
  'stagectl/status.c', 'stagectl/up.c',
  dependencies: client_dep,
  install: true)
