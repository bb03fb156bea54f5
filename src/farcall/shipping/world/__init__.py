"""Makes a task find the script's world: its changes to modules, its libraries' settings, its patches and plug-ins.

A worker imports the user's modules itself, so it lacks whatever the script has done since. The client finds that out in
four steps, which `submitting.world` drives, and the worker does the fifth.

- Record. `recording` hooks each import of one of the user's modules. `imports` then keeps a baseline, which is the
  module as its import left it (`baselines`, `states`), and `circumstances` keeps what the import found around it.
- Reach. `reach` reads which globals and libraries a task's code can get to, and `graph` follows those links. Only what
  a task can reach is checked, sent, refused or counted in a journal.
- Compare. The difference between a global and its baseline is a list of edits (`edits`). `libraries` reads settings,
  `patching` finds what the script has put in installed modules, and `plug_ins` what it imports for an effect.
- Pack. `changes` turns each difference into a part of the world, which travels as a blob, or into a refusal.
- Apply. On the worker, `reenacting` repeats each import in its circumstances, and `applying` makes the edits. It undoes
  them when a batch comes with another world.
"""
