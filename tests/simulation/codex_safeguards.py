"""The safeguards in the protocol client and the Codex runtime."""

from tests.simulation.mutation import Safeguard

_CODEX = "harness.runtimes.codex"

CODEX_SAFEGUARDS = {
    "bound-the-requests": Safeguard(
        "protocol.connection", "Semaphore(MAX_IN_FLIGHT,", "Semaphore(10_000,", "flood", "crowd"
    ),
    "retry-when-overloaded": Safeguard(
        "protocol.connection",
        "if anyio.current_time() + 2 * pause_s >= scope.deadline:",
        "if True:",
        "cause",
        "overload",
        first_seed=6,
    ),
    "never-repeat-a-steer": Safeguard(
        f"{_CODEX}.family.owner",
        "link.suspect.set()\n            await anyio.sleep_forever()",
        "await self._steer(delivery)",
        "duplicate",
        scenario=("test_a_steer_whose_reply_was_lost_enters_once",),
    ),
    "only-output-counts": Safeguard(
        f"{_CODEX}.family.items", "if is_output(item):", "if True:", "seen"
    ),
    "read-the-history-back": Safeguard(
        f"{_CODEX}.stored_turns", "items[:oldest][::-1]", "[]", "in_history", "codex_crash"
    ),
    "read-from-the-bookmark": Safeguard(
        f"{_CODEX}.stored_turns",
        " or (bookmark and unread is None):",
        ":",
        "one reply",
        scenario=(
            "test_each_answer_that_a_goal_gave_unheard_becomes_a_reply",
            "cut",
        ),
    ),
    "count-what-was-given": Safeguard(
        f"{_CODEX}.family.items",
        "return self.is_unread and self.published[digest_of(text)] <= 0",
        "return self.is_unread",
        "one reply",
        "remote,goals,disconnect,host_crash",
        first_seed=6,
    ),
    "interrupt-the-turn": Safeguard(
        f"{_CODEX}.family.owner",
        "await client.interrupt_turn(thread, turn_id)",
        "pass",
        "stopped",
        first_seed=2,
    ),
    "end-the-commands": Safeguard(
        f"{_CODEX}.family.step",
        "ends_turn = scope.other_turn or (",
        "ends_turn = scope.other_turn and (",
        "stopped",
        first_seed=1,
    ),
    "end-a-late-command": Safeguard(
        f"{_CODEX}.family.step",
        "return at >= command.since + LISTED_WITHIN_S",
        "return True",
        "stopped",
        "remote",
        first_seed=1,
    ),
    "end-the-orphans": Safeguard(
        f"{_CODEX}.family.owner",
        "await anyio.to_thread.run_sync(end_orphans, [run.thread], began)",
        "pass",
        "stopped",
        "codex_crash",
    ),
    "probe-a-silent-server": Safeguard(
        f"{_CODEX}.supervisor", "tasks.start_soon(self._probe, link)", "pass", "stuck", "silence"
    ),
    "adopt-no-stranger": Safeguard(
        f"{_CODEX}.family.turn",
        "TurnState.STARTING and self.kind in (RunKind.COMPACT, RunKind.AGENT)",
        "TurnState.STARTING and self.kind is not RunKind.REVIEW",
        "one run",
        scenario=("test_their_compaction_is_not_taken_for_a_turn_whose_start_is_on_its_way",),
    ),
    "doubt-a-turn-found-running": Safeguard(
        f"{_CODEX}.family.turn",
        "self.items.is_unproven = True",
        "pass",
        "answered",
        scenario=(
            "test_their_answer_is_not_taken_for_a_review_that_ended_unheard",
            "kill_host",
            "goes on",
        ),
    ),
}
