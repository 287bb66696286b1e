"""Each safeguard of the promise, the edit that removes it, and the check that must then fail."""

from contextlib import nullcontext

from tests.simulation.codex_safeguards import CODEX_SAFEGUARDS
from tests.simulation.hosts.safeguards import HOST_SAFEGUARDS
from tests.simulation.mutation import Safeguard, mutated
from tests.simulation.own_work_safeguards import OWN_WORK_SAFEGUARDS


def removed(name):
    safeguard = (SAFEGUARDS | HOST_SAFEGUARDS).get(name)
    if safeguard and safeguard.module:
        return mutated(*safeguard[:3])
    return nullcontext()


SAFEGUARDS = {
    "accepted-is-not-entered": Safeguard(
        "harness.queue.from_runtime", "mark_accepted(", "mark_entered(", "in_history", first_seed=7
    ),
    "echoed-is-not-seen": Safeguard(
        "harness.queue.verdicts",
        "if entry.stage is Stage.SEEN:",
        "if entry.stage in (Stage.SEEN, Stage.ENTERED):",
        "answered",
        first_seed=17,
    ),
    "continue-without-a-copy": Safeguard(
        "harness.queue.entries",
        "if entry.can_be_continued:",
        "if False:",
        "duplicate",
        first_seed=1,
    ),
    "take-out-the-unanswered": Safeguard(
        "harness.queue.unanswered",
        "if all(state.reach.may_enter_all(entry.role) for entry in left):",
        "if True:",
        "role",
        "roles",
        first_seed=2,
    ),
    "requeue-a-lost-steer": Safeguard(
        "harness.queue.verdicts",
        "return VERDICTS[_standing(entry, opening)][close]",
        "return Verdict.BREAK if _standing(entry, opening) is Standing.NOT_ENTERED "
        "else VERDICTS[_standing(entry, opening)][close]",
        "cause",
        "stall",
        first_seed=18,
    ),
    "entered-is-not-cancelled": Safeguard(
        "harness.queue.entry",
        "if self.presence in _IN_HISTORY or self.taken_out:",
        "if False:",
        "never read",
    ),
    "doubt-after-a-crash": Safeguard(
        "harness.queue.entry",
        "elif self.presence is Presence.DOUBTFUL:",
        "elif False:",
        "never read",
        "crash_in_echo",
        first_seed=23,
    ),
    "mark-a-redelivery": Safeguard(
        "harness.queue.entries",
        "if entry.stage is not Stage.SEEN and not entry.withdrawn:",
        "if False:",
        "duplicate",
        "crash_in_echo",
        first_seed=23,
    ),
    "keep-its-place": Safeguard(
        "harness.queue.entries",
        "index.move_to_end(entry.id)",
        "pass",
        "order",
        "stall",
        first_seed=68,
    ),
    "stay-behind-a-fallback": Safeguard(
        "harness.queue.entries",
        "return (entry.message.route, entry.role) in self._held_routes",
        "return False",
        "order",
        first_seed=14,
    ),
    "batch-by-route": Safeguard(
        "harness.queue.batching",
        "if entry.message.route != first.message.route or",
        "if",
        "mode",
        first_seed=1,
    ),
    "backlog-gets-its-run": Safeguard(
        "harness.queue.verdicts", "return Standing.OWED_A_RUN", "pass", "mode", first_seed=6
    ),
    "find-the-culprit": Safeguard(
        "harness.queue.from_runtime",
        "run.refusal, Move.SUSPECT)",
        "run.refusal)",
        "stuck",
        "junk",
        first_seed=11,
    ),
    "apply-the-cap": Safeguard(
        "harness.queue.from_people", "if count < limit:", "if count <= limit:", "cap", first_seed=6
    ),
    "one-receipt-an-id": Safeguard(
        "harness.intake.admission", "if first:", "if False:", "one outcome", first_seed=2
    ),
    "session-lock": Safeguard(
        "harness.sessions.registry",
        "if callers[0] is not self:",
        "if False:",
        "order",
        first_seed=30,
    ),
    "store-before-starting": Safeguard(
        "harness.sessions.run",
        "await self._journal.flush()\n            if self.input:",
        "if self.input:",
        "duplicate",
        "host_crash",
        first_seed=2,
    ),
    "store-before-steering": Safeguard(
        "harness.sessions.run",
        "await self._journal.flush()\n                if await self._refuse_missing_files(del",
        "if await self._refuse_missing_files(del",
        "duplicate",
        "host_crash",
        first_seed=38,
    ),
    "recover-after-a-restart": Safeguard(
        "harness.queue.from_people",
        "state.needs_recovery = bool(entries.delivered) or work.unfinished",
        "entries.requeue(entries.take_all_back(), None)",
        "duplicate",
        "host_crash",
    ),
    "lane-limit": Safeguard(
        "harness.sessions.lanes",
        "slot.at_once or len(traffic.running) < self.limit",
        "slot.at_once or len(traffic.running) <= self.limit",
        "lanes",
        first_seed=14,
    ),
    "hand-the-slot-on": Safeguard(
        "harness.sessions.lanes", "successor.on_grant()", "pass", "stuck", first_seed=15
    ),
    "expiry-is-no-approval": Safeguard(
        "harness.sessions.approvals", 'Decision("expired")', 'Decision("approved")', "approval"
    ),
    "culprit-without-the-summary": Safeguard(
        "harness.queue.batching",
        "if first.stage is Stage.SUSPECT or first.runs_alone:",
        "if first.runs_alone:",
        "stuck",
        scenario=("test_a_refused_message_is_tried_without_the_overflow_summary",),
    ),
    "bar-another-roles-steer": Safeguard(
        "harness.queue.steering",
        "if state.run and not state.reach.may_enter(entry.role, state.role):",
        "if False:",
        "role",
        "roles",
    ),
    "bar-a-steer-that-waited": Safeguard(
        "harness.queue.scheduling",
        "steering.keep_other_roles_out(state)",
        "pass",
        "role",
        "roles",
        first_seed=11,
    ),
    "batch-by-role": Safeguard(
        "harness.queue.batching", " or entry.role != first.role:", ":", "role", "roles"
    ),
    **CODEX_SAFEGUARDS,
    **OWN_WORK_SAFEGUARDS,
}
