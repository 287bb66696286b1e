"""The approvals and questions that are open in one session.

Nothing is approved by default. A decision reaches the runtime only once it is stored, so no command
runs on an approval of which a crash would leave no record.
"""

import secrets
import sys
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import anyio
from msgspec import Struct, field

from harness.errors import ConfigError, StoreError, UnknownRequest
from harness.events import ApprovalRequested, ApprovalResolved, Event, Outcome
from harness.queue.text import encodable
from harness.queue.work import Origin
from harness.runtimes import Decision
from harness.sessions.journal import SessionJournal
from harness.team import Roles

MAX_OPEN = 100


class _Open(Struct):
    request: ApprovalRequested
    run: str | None
    """`None` for a subagent's, which can outlive any run."""
    yields_to_steer: bool
    decision: Decision | None = None
    settled: anyio.Event = field(default_factory=anyio.Event)


class Decider(NamedTuple):
    """Who settles a request. One with no role is the host, who may settle anything."""

    name: str | None = None
    role: str | None = None


class Approvals:
    def __init__(self, journal: SessionJournal, roles: Roles, timeout_s: float) -> None:
        self._roles = roles
        self._journal = journal
        self._timeout_s = min(timeout_s, sys.float_info.max)  # JSON has no infinity.
        self._open: dict[str, _Open] = {}
        self._stops = 0

    def __bool__(self) -> bool:
        return bool(self._open)

    @property
    def requests(self) -> list[ApprovalRequested]:
        return [entry.request for entry in self._open.values()]

    async def ask(
        self,
        request: ApprovalRequested,
        origin: Origin,
        run: str | None = None,
        yields_to_steer: bool = False,
    ) -> Decision:
        if len(self._open) >= MAX_OPEN:
            return Decision("denied")
        # An agent that stops waiting sooner than we would gives its own time limit.
        if not 0 < request.timeout_s < self._timeout_s:
            request.timeout_s = self._timeout_s
        request.request_id = secrets.token_hex(4)
        request.sender, request.route, request.role = origin.sender, origin.route, origin.role
        entry = self._open[request.request_id] = _Open(request, run, yields_to_steer)
        stops = self._stops
        self._announce(request)
        try:
            with anyio.move_on_after(request.timeout_s):
                await entry.settled.wait()
            decision = entry.decision or self._settle(request.request_id, Decision("expired"))
            await self._journal.flush()
        except StoreError:
            return Decision("withdrawn")
        finally:
            if entry.decision is None:
                self._settle(request.request_id, Decision("withdrawn"))
        if self._stops != stops:
            # A stop came while the decision was being stored.
            return Decision("withdrawn")
        return decision

    def approve(self, request_id: str, by: Decider) -> None:
        if self._find(request_id, by, "approve").questions:
            raise ConfigError(f"request {request_id} asks questions: answer it, or deny it")
        self._settle(request_id, Decision("approved"), by.name)

    def deny(self, request_id: str, by: Decider) -> None:
        self._find(request_id, by, "deny")
        self._settle(request_id, Decision("denied"), by.name)

    def answer(
        self, request_id: str, answers: Mapping[str, str | Sequence[str]], by: Decider
    ) -> None:
        asked = [question.id for question in self._find(request_id, by, "answer").questions]
        if not asked:
            raise ConfigError(f"request {request_id} asks no question: approve it, or deny it")
        lists = {}
        for key, answer in answers.items():
            if key not in asked:
                raise ConfigError(f"no question {key!r:.60} was asked; choose {', '.join(asked)}")
            if isinstance(answer, str):
                lists[key] = [answer]
            else:
                lists[key] = list(map(str, answer))
        self._settle(request_id, Decision("answered", lists), by.name)

    def stop(self) -> None:
        self._stops += 1
        self._settle_each(list(self._open), "withdrawn")

    def end_run(self, run: str) -> None:
        own = [key for key, entry in self._open.items() if entry.run == run]
        self._settle_each(own, "withdrawn")

    def skip_for_steer(self) -> None:
        yielding = [key for key, entry in self._open.items() if entry.yields_to_steer]
        self._settle_each(yielding, "skipped")

    def _find(
        self, request_id: str, by: Decider, how: Literal["approve", "deny", "answer"]
    ) -> ApprovalRequested:
        if request_id not in self._open:
            raise unknown_request(request_id)
        request = self._open[request_id].request
        self._roles.check_may_settle(by.role, request, how)
        return request

    def _settle_each(self, request_ids: list[str], outcome: Outcome) -> None:
        for request_id in request_ids:
            self._settle(request_id, Decision(outcome))

    def _settle(self, request_id: str, decision: Decision, by: str | None = None) -> Decision:
        entry = self._open.pop(request_id)
        entry.decision = decision
        entry.settled.set()
        resolved = ApprovalResolved(request_id=request_id, outcome=decision.outcome, by=by)
        for question in entry.request.questions:
            if question.id in decision.answers and not question.secret:
                resolved.answers[question.id] = list(map(encodable, decision.answers[question.id]))
        self._announce(resolved)
        return decision

    def _announce(self, event: Event) -> None:
        self._journal.update(approvals=tuple(self._open))
        self._journal.emit(event)


def unknown_request(request_id: str) -> UnknownRequest:
    return UnknownRequest(f"no request {request_id!r:.60} is open in this session")
