"""Each safeguard of the promise, the edit that removes it, and the check that must then fail."""

from contextlib import nullcontext

from tests.simulation.codex_safeguards import CODEX_SAFEGUARDS
from tests.simulation.mutation import Safeguard, mutated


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
        "harness.intake.admission",
        "if first := hub.journal.receipt(message.session, message.id):",
        "if first := None:",
        "one outcome",
    ),
    "turnstile": Safeguard(
        "harness.intake.admission",
        " or self._turnstiles.busy(message.session):",
        ":",
        "order",
        first_seed=4,
    ),
    "store-before-starting": Safeguard(
        "harness.sessions.run",
        "await self._journal.flush()\n                if self.stopping and",
        "if self.stopping and",
        "duplicate",
        "host_crash",
        first_seed=1,
    ),
    "store-before-steering": Safeguard(
        "harness.sessions.run",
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
        "harness.sessions.lanes",
        "traffic.running < self._lane",
        "traffic.running <= self._lane",
        "lanes",
        first_seed=14,
    ),
    "hand-the-slot-on": Safeguard(
        "harness.sessions.lanes", "heir.on_grant()", "pass", "stuck", first_seed=14
    ),
    "expiry-is-no-approval": Safeguard(
        "harness.sessions.approvals", 'Decision("expired")', 'Decision("approved")', "approval"
    ),
    "culprit-without-the-summary": Safeguard(
        "harness.queue.batching",
        "if first.alone or first.own_run",
        "if first.own_run",
        "stuck",
        first_seed=35,
    ),
    **CODEX_SAFEGUARDS,
}
