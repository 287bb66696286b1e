"""The approvals and questions that are open in one run. Nothing is approved by default."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import anyio

from harness.errors import ConfigError, UnknownRequest
from harness.events import ApprovalRequested, ApprovalResolved, Event, Outcome
from harness.runtimes import Decision

MAX_OPEN = 100


@dataclass
class _Open:
    request: ApprovalRequested
    yields: bool
    decision: Decision | None = None
    settled: anyio.Event = field(default_factory=anyio.Event)


class Approvals:
    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._open: dict[str, _Open] = {}

    @property
    def requests(self) -> list[ApprovalRequested]:
        return [entry.request for entry in self._open.values()]

    async def ask(self, request: ApprovalRequested, *, yields: bool) -> Decision:
        if len(self._open) >= MAX_OPEN:
            return Decision("denied")
        request_id = request.request_id = secrets.token_hex(4)
        entry = self._open[request_id] = _Open(request, yields)
        self._emit(request)
        try:
            with anyio.move_on_after(request.timeout_s):
                await entry.settled.wait()
            return entry.decision or self._settle(request_id, Decision("expired"))
        finally:
            if entry.decision is None:
                self._settle(request_id, Decision("withdrawn"))

    def approve(self, request_id: str) -> None:
        if self._find(request_id).questions:
            raise ConfigError(f"request {request_id} asks questions: answer it, or deny it")
        self._settle(request_id, Decision("approved"))

    def deny(self, request_id: str) -> None:
        self._find(request_id)
        self._settle(request_id, Decision("denied"))

    def answer(self, request_id: str, answers: Mapping[str, str | Sequence[str]]) -> None:
        asked = [question.id for question in self._find(request_id).questions]
        if not asked:
            raise ConfigError(f"request {request_id} asks no question: approve it, or deny it")
        for key in answers:
            if key not in asked:
                raise ConfigError(f"no question {key!r:.60} was asked; choose {', '.join(asked)}")
        lists = {k: [v] if isinstance(v, str) else list(map(str, v)) for k, v in answers.items()}
        self._settle(request_id, Decision("answered", lists))

    def settle_all(self, outcome: Outcome, *, yielding_only: bool = False) -> None:
        for request_id, entry in list(self._open.items()):
            if entry.yields or not yielding_only:
                self._settle(request_id, Decision(outcome))

    def _find(self, request_id: str) -> ApprovalRequested:
        if request_id not in self._open:
            raise unknown_request(request_id)
        return self._open[request_id].request

    def _settle(self, request_id: str, decision: Decision) -> Decision:
        entry = self._open.pop(request_id)
        entry.decision = decision
        entry.settled.set()
        self._emit(ApprovalResolved(request_id=request_id, outcome=decision.outcome))
        return decision


def unknown_request(request_id: str) -> UnknownRequest:
    return UnknownRequest(f"no request {request_id!r:.60} is open in this session")
