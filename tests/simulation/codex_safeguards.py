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
        first_seed=33,
    ),
    "never-repeat-a-steer": Safeguard(
        f"{_CODEX}.driver",
        "link.suspect.set()\n            await anyio.sleep_forever()",
        "await self._steer(delivery)",
        "duplicate",
        "remote,disconnect,lost_reply",
        first_seed=13,
    ),
    "only-output-counts": Safeguard(
        f"{_CODEX}.tracking.reporter", "if not is_output(item):", "if False:", "seen"
    ),
    "read-the-history-back": Safeguard(
        f"{_CODEX}.history",
        "return items[:oldest][::-1]",
        "return []",
        "in_history",
        "codex_crash",
        first_seed=4,
    ),
    "interrupt-the-turn": Safeguard(
        f"{_CODEX}.stopping",
        "await link.client.interrupt_turn(thread, target)",
        "pass",
        "stopped",
    ),
    "end-the-commands": Safeguard(
        f"{_CODEX}.stopping",
        'await request("thread/backgroundTerminals/clean", params)',
        "pass",
        "stopped",
    ),
    "end-a-late-command": Safeguard(
        f"{_CODEX}.tracking.tracker",
        "return any(item.process_id for",
        "return any(False for",
        "stopped",
        "remote",
        first_seed=2,
    ),
    "end-the-orphans": Safeguard(
        f"{_CODEX}.runner",
        "await anyio.to_thread.run_sync(orphans.end_orphans, run.thread, began)",
        "pass",
        "stopped",
        "codex_crash",
    ),
    "probe-a-silent-server": Safeguard(
        f"{_CODEX}.server",
        "while self._upkeep.probe_s and not",
        "while False and not",
        "cause",
        "silence",
        first_seed=23,
    ),
    "adopt-no-stranger": Safeguard(
        f"{_CODEX}.tracking.tracker",
        "TurnState.STARTING and self._kind is RunKind.COMPACT",
        "TurnState.STARTING and self._kind is not RunKind.REVIEW",
        "one run",
        "outsider,stall",
        first_seed=18,
    ),
}
