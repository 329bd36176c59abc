stagefsd = executable('stagefsd',
  'stagefsd/clear.c', 'stagefsd/folder.c', 'stagefsd/main.c', 'stagefsd/node.c', 'stagefsd/places.c',
  'stagefsd/queries.c', 'stagefsd/relay.c', 'stagefsd/start.c', 'stagefsd/stop.c', 'stagefsd/survey.c',
  dependencies: [control_dep, mount_dep, staging_dep],
  install: true)

stagectl = executable('stagectl',
  'stagectl/crew.c', 'stagectl/down.c', 'stagectl/files.c', 'stagectl/main.c', 'stagectl/plan.c',
  'stagectl/status.c', 'stagectl/transfer.c', 'stagectl/transfer_pairs.c', 'stagectl/transfer_wait.c',
  'stagectl/transfer_watch.c', 'stagectl/up.c',
  dependencies: [client_dep, staging_common_dep],
  install: true)
