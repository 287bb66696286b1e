"""Gives a run its worktree.

To be built here, and hooked in at:

- `LiveRun._call` (sessions/run.py), where `Plan.worktree` is known and `Setup.cwd` can be replaced.
- `LiveRun.execute`, before `facts.Ended`, for the checkpoint and the exact changed files.
- `_chosen` (sessions/status.py) for `Status.cwd`, and `Team.check_folders` for start-up.
- `Conversations` (intake/conversations.py): `fork`, `forget`, and `alone` for diff and undo.
  A command is inside the turnstile already.
- `SessionRecord` (store/records.py) for what is stored. `queue.run.mark` is the run's mark, and
  `planning.move_to_thread` rebinds a session.
"""
