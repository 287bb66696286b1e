"""Runs on `codex app-server`. Every oddity of Codex's ends in this package or in `protocol`.

What Codex does, and what is done about it. `midturn conformance` shows which version does which.

Input:

- An accepted steer is only buffered, and an interrupt discards it silently. So only the echo of its
  id counts. Without one, the message is delivered again, or `cancelled` after a stop.
- An interrupt can fall between a message's entry and its echo. So we look for its text in the
  rollout. If it is there, or Codex is remote, it is `interrupted`, or marked when it is sent again.
- A steer in a turn's last milliseconds is echoed, and no model call follows. So it is seen only
  once output starts after the echo. A tool is no proof, since an earlier script can start one.
- A message that is sent twice is in the prompt twice. So input that got no reply is never repeated.
- A steer cuts a streaming answer off, and that item never completes. That is `reply.superseded`.
- `turn/start` steers a busy thread, and a compaction kills its turn. So runs start on idle threads.
- Reviews and compactions refuse steers. We send none into our own, and fall back from any other.
- Any client may give a message an id, and a review's prompt looks like a message with none. So our
  deliveries are known by the form of their ids, and a review's prompt by its turn.
- Unparsable lines, and part of a large burst, are dropped without a reply. So `protocol` refuses
  what it cannot encode, bounds the requests in flight and gives each a deadline.

Approvals:

- Every refusal reads "rejected by user". So a note is added before an expired request is refused.
- An approval for the session is lost when its thread is unloaded, and is not offered for a plain
  command. So the harness stores those, by role, and Codex gets single ones.
- Plan mode prevents no write, and sticks to the thread. So the run is read-only, and every later
  load names the mode.

Stopping:

- A review has two ids, and only one takes an interrupt. Both are kept.
- An early interrupt fails, and a second one gets no reply. So we ask until one is taken, and not
  again on that connection.
- A command outlives the interrupt, and completes under the old turn's id. So the run's commands are
  ended, and items are attributed by turn.
- A command that is interrupted while its sandbox starts is orphaned and unlisted. It is found by
  the thread's id in its environment.
- A goal's next turn begins the moment one ends, and when its thread is loaded. So the goal is
  paused before a load, and in mid-turn when anyone else wants the turn or the slot. A paused goal
  counts no tokens, so we count them, and tell Codex what is left of the budget.
- A subagent outlives its parent's interrupt, and may be named by no item. It is listed late, but
  always by the end of its parent's turn. So a stop ends only on a list from after that end.

Frames written by hand stand in for Codex in the tests of hooks' messages, the automatic reviewer,
an image without data, some tools' results, and spend limits other than a project's.
"""

from harness.runtimes.codex.runtime import CodexRuntime

__all__ = ["CodexRuntime"]
