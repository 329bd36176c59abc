transfer_sources = files(
  'commands.c', 'leader.c', 'describe.c', 'history.c', 'left_out.c', 'failed_outs.c', 'disconnected.c', 'resume.c', 'run.c',
  'salvage.c', 'serve.c', 'transfer.c', 'unsaved.c', 'delete.c', 'scan.c', 'early/choose.c', 'early/filling.c',
  'early/ledger.c', 'early/pass.c', 'early/settle.c')
