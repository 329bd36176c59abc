transfer_sources = files(
  'commands.c', 'deputy.c', 'describe.c', 'history.c', 'left_out.c', 'owed.c', 'remains.c', 'resume.c', 'run.c',
  'salvage.c', 'serve.c', 'transfer.c', 'unsaved.c')
