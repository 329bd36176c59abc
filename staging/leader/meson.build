leader_sources = files(
  'commands.c', 'history.c', 'owed.c', 'run.c', 'serve.c', 'transfer.c')
