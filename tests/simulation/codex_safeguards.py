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
        f"{_CODEX}.driver",
        "link.suspect.set()\n            await anyio.sleep_forever()",
        "await self._steer(delivery)",
        "duplicate",
        "remote,disconnect,lost_reply",
    ),
    "only-output-counts": Safeguard(
        f"{_CODEX}.tracking.reporter", "if not is_output(item):", "if False:", "seen"
    ),
    "read-the-history-back": Safeguard(
        f"{_CODEX}.history",
        "items[:oldest][::-1]",
        "[]",
        "in_history",
        "codex_crash",
        first_seed=4,
    ),
    "read-from-the-bookmark": Safeguard(
        f"{_CODEX}.history",
        " or (bookmark and unread is None):",
        ":",
        "one reply",
        "remote,goals,disconnect,host_crash",
    ),
    "count-what-was-given": Safeguard(
        f"{_CODEX}.tracking.catch_up",
        "return self._given[digest(text)] <= 0",
        "return True",
        "one reply",
        "remote,goals,disconnect,host_crash",
    ),
    "interrupt-the-turn": Safeguard(
        f"{_CODEX}.stopping",
        "await client.interrupt_turn(thread, target)",
        "pass",
        "stopped",
        first_seed=2,
    ),
    "end-the-commands": Safeguard(
        f"{_CODEX}.stopping",
        'await client.request("thread/backgroundTerminals/clean", {"threadId": thread})',
        "pass",
        "stopped",
        first_seed=1,
    ),
    "end-a-late-command": Safeguard(
        f"{_CODEX}.tracking.tracker",
        "return any(item.process_id for",
        "return any(False for",
        "stopped",
        "remote",
        first_seed=18,
    ),
    "end-the-orphans": Safeguard(
        f"{_CODEX}.runner",
        "await anyio.to_thread.run_sync(orphans.end_orphans, thread, ticks)",
        "pass",
        "stopped",
        "codex_crash",
    ),
    "probe-a-silent-server": Safeguard(
        f"{_CODEX}.server",
        "while self._upkeep.probe_s and not",
        "while False and not",
        "stuck",
        "silence",
    ),
    "adopt-no-stranger": Safeguard(
        f"{_CODEX}.tracking.tracker",
        "TurnState.STARTING and self._kind in (RunKind.COMPACT, RunKind.AGENT)",
        "TurnState.STARTING and self._kind is not RunKind.REVIEW",
        "one run",
        "outsider,stall",
        first_seed=172,
    ),
}
