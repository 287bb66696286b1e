"""Each safeguard of the promise, the edit that removes it, and the check that must then fail."""

from contextlib import nullcontext
from typing import NamedTuple

from tests.simulation.mutation import mutated

_CODEX = "harness.runtimes.codex"


class Safeguard(NamedTuple):
    module: str
    old: str
    new: str
    check: str
    only: str = ""
    """The hazards and traits under which its absence shows soonest."""
    first_seed: int = 0


def removed(name):
    return mutated(*SAFEGUARDS[name][:3]) if name else nullcontext()


SAFEGUARDS = {
    "accepted-is-not-entered": Safeguard(
        "harness.queue.machine",
        "self.flight.advance(delivery_id, Stage.SENT)",
        "self.flight.advance(delivery_id, Stage.ENTERED)",
        "in_history",
    ),
    "echoed-is-not-seen": Safeguard(
        "harness.queue.verdicts",
        "if entry.stage is Stage.SEEN:",
        "if entry.stage >= Stage.ENTERED:",
        "answered",
        first_seed=10,
    ),
    "continue-without-a-copy": Safeguard(
        "harness.queue.verdicts",
        "Next.CONTINUE if entered else Next.REQUEUE",
        "Next.REQUEUE",
        "duplicate",
        first_seed=2,
    ),
    "requeue-a-lost-steer": Safeguard(
        "harness.queue.verdicts",
        "status is not End.LOST:\n        return Next.REQUEUE",
        "status is not End.LOST:\n        return broken",
        "cause",
        "stall",
    ),
    "entered-is-not-cancelled": Safeguard(
        "harness.queue.ledger", "if entry.in_history or entry.doubted:", "if False:", "never read"
    ),
    "doubt-after-a-crash": Safeguard(
        "harness.queue.ledger",
        "if entry.in_history or entry.doubted:",
        "if entry.in_history:",
        "never read",
        "crash_in_echo",
        first_seed=6,
    ),
    "mark-a-redelivery": Safeguard(
        "harness.queue.flight",
        "entry.redelivered |= not entry.withdrawn",
        "pass",
        "duplicate",
        "crash_in_echo",
    ),
    "keep-its-place": Safeguard(
        "harness.queue.waiting",
        "index.move_to_end(entry.id)",
        "pass",
        "order",
        "stall",
        first_seed=13,
    ),
    "stay-behind-a-fallback": Safeguard(
        "harness.queue.waiting",
        "return route in self._held_routes",
        "return False",
        "order",
        first_seed=1,
    ),
    "batch-by-route": Safeguard(
        "harness.queue.batching", "entry.message.route != first.message.route or ", "", "mode"
    ),
    "backlog-gets-its-run": Safeguard(
        "harness.queue.verdicts", "return Next.SECOND_PASS", "pass", "mode"
    ),
    "find-the-culprit": Safeguard(
        "harness.queue.machine", "entry.alone = True", "pass", "stuck", first_seed=3
    ),
    "apply-the-cap": Safeguard(
        "harness.queue.ledger", "- results) < limit:", "- results) <= limit:", "cap", first_seed=1
    ),
    "one-receipt-an-id": Safeguard(
        "harness.intake",
        "if first := hub.journal.receipt(message.session, message.id):",
        "if first := None:",
        "one outcome",
    ),
    "turnstile": Safeguard(
        "harness.intake", " or self._turnstiles.busy(message.session):", ":", "order", first_seed=4
    ),
    "store-before-starting": Safeguard(
        "harness.run",
        "await self._journal.flush()\n                if self.stopping and",
        "if self.stopping and",
        "duplicate",
        "host_crash",
        first_seed=1,
    ),
    "store-before-steering": Safeguard(
        "harness.run",
        "with scope:\n            await self._journal.flush()",
        "with scope:",
        "duplicate",
        "host_crash",
        first_seed=27,
    ),
    "recover-after-a-restart": Safeguard(
        "harness.queue.machine",
        "self._unverified = bool(self.flight)",
        "self.ledger.land(lambda _: Next.REQUEUE)",
        "duplicate",
        "host_crash",
    ),
    "lane-limit": Safeguard(
        "harness.lanes",
        "traffic.running < self._lane",
        "traffic.running <= self._lane",
        "lanes",
        first_seed=14,
    ),
    "hand-the-slot-on": Safeguard(
        "harness.lanes", "heir.on_grant()", "pass", "stuck", first_seed=14
    ),
    "expiry-is-no-approval": Safeguard(
        "harness.approvals", 'Decision("expired")', 'Decision("approved")', "approval"
    ),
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
        f"{_CODEX}.turn",
        "link.suspect.set()\n            await anyio.sleep_forever()",
        "await self._steer(delivery)",
        "duplicate",
        "remote,disconnect,lost_reply",
        first_seed=13,
    ),
    "only-output-counts": Safeguard(
        f"{_CODEX}.narrator", "if not is_output(item):", "if False:", "seen"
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
        "return await link.client.interrupt_turn(thread, target)",
        "return None",
        "stopped",
    ),
    "end-the-commands": Safeguard(
        f"{_CODEX}.stopping",
        'await request("thread/backgroundTerminals/clean", params)',
        "pass",
        "stopped",
    ),
    "end-a-late-command": Safeguard(
        f"{_CODEX}.turn",
        "(running and",
        "(False and",
        "stopped",
        "remote",
        first_seed=2,
    ),
    "end-the-strays": Safeguard(
        f"{_CODEX}.runner",
        "await anyio.to_thread.run_sync(strays.end_strays, run.thread, began)",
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
    "culprit-without-the-summary": Safeguard(
        "harness.queue.batching",
        "if first.alone or first.own_run",
        "if first.own_run",
        "stuck",
        first_seed=35,
    ),
    "adopt-no-stranger": Safeguard(
        f"{_CODEX}.turn",
        "self._adopts_id = self.run.kind is RunKind.COMPACT",
        "self._adopts_id = self.run.kind is not RunKind.REVIEW",
        "one run",
        "outsider,stall",
        first_seed=18,
    ),
}
