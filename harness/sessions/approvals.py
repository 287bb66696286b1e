"""The approvals and questions that are open in one session.

Nothing is approved by default. A decision reaches the runtime only once it is stored, so no command
runs on an approval of which a crash would leave no record.

An approval for the rest of the session is kept here, and the runtime hears of each use as of a
single approval. Codex would keep it only while the thread stays loaded, and knows no roles.
"""

import hashlib
import logging
import secrets
import sys
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from typing import Annotated, Any, Literal, NamedTuple

import anyio
import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from harness import log
from harness.errors import ConfigError, NotAllowed, StoreError, UnknownRequest
from harness.events import ApprovalRequested, ApprovalResolved, Event, Outcome, Question
from harness.queue.text import clip, encodable
from harness.queue.work import Origin
from harness.runtimes import Decision
from harness.sessions.journal import SessionJournal
from harness.store.records import Grant
from harness.team import Roles
from harness.wording import counted

MAX_OPEN = 100
MAX_GRANTS = 200

_FORMATS: dict[str, tuple[Any, str]] = {
    "email": (Annotated[str, Meta(pattern=r"^[^@\s]+@[^@\s]+\Z")], "an email address"),
    "uri": (
        Annotated[str, Meta(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*:\S+\Z")],
        "a URL, such as https://example.com",
    ),
    "date": (date, "a date, such as 2027-01-31"),
    "date-time": (
        Annotated[datetime, Meta(tz=True)],
        "a date and a time, such as 2027-01-31T09:00:00Z",
    ),
}


class _Open(Struct):
    request: ApprovalRequested
    run: str | None
    """`None` for a subagent's, which can outlive any run."""
    yields_to_steer: bool
    digests: list[str]
    """Of what it covers."""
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
        self._profile: str | None = None
        """That of the latest run, which a choice in mid-run does not change."""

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
        if len(request.covers) > MAX_GRANTS:
            request.covers = ()
        if request.kind == "elicitation":
            fields = (replace(each, options_only=bool(each.options)) for each in request.questions)
            request.questions = tuple(fields)
        entry = _Open(request, run, yields_to_steer, _digests(request, self._profile))
        stops = self._stops
        if self._is_granted(entry):
            what = f"a {request.kind} request was approved earlier for the session"
            log.write(logging.INFO, what, self._journal.key, run)
            entry.decision = Decision("approved")
            entry.settled.set()
        else:
            self._open[request.request_id] = entry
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

    def approve(self, request_id: str, by: Decider, *, for_session: bool = False) -> None:
        request = self._find(request_id, by, "approve")
        if request.questions:
            raise ConfigError(f"request {request_id} asks questions: answer it, or deny it")
        if for_session and not request.offers_session:
            raise ConfigError(f"request {request_id} can only be approved once")
        if for_session:
            new = [Grant(digest, by.role) for digest in self._open[request_id].digests]
            self._journal.update(grants=(*self._journal.record.grants, *new)[-MAX_GRANTS:])
        self._settle(request_id, Decision("approved"), by.name, for_session)

    def deny(self, request_id: str, by: Decider, reason: str = "") -> ApprovalRequested:
        """Return the request. The caller queues the reason as a steer, before it next awaits."""
        request = self._find(request_id, by, "deny")
        self._settle(request_id, Decision("denied", reason=reason or None), by.name)
        return request

    def skip(self, request_id: str) -> None:
        """Close a question, because a steer has been queued in place of its answer."""
        if request_id in self._open:
            self._settle(request_id, Decision("skipped"))

    def may_settle(
        self,
        role: str | None,
        request: ApprovalRequested,
        how: Literal["approve", "deny", "answer"],
    ) -> bool:
        try:
            self._roles.check_may_settle(role, request, how)
        except (NotAllowed, ConfigError):
            return False
        return True

    def _is_granted(self, entry: _Open) -> bool:
        """A grant lapses when the role that gave it may no longer approve."""
        granted = {
            grant.digest
            for grant in self._journal.record.grants
            if grant.digest in entry.digests
            and self.may_settle(grant.by_role, entry.request, "approve")
        }
        return entry.request.offers_session and granted.issuperset(entry.digests)

    def answer(
        self, request_id: str, answers: Mapping[str, str | Sequence[str]], by: Decider
    ) -> None:
        request = self._find(request_id, by, "answer")
        asked = {question.id: question for question in request.questions}
        if not asked:
            raise ConfigError(f"request {request_id} asks no question: approve it, or deny it")
        lists = {}
        for key, answer in answers.items():
            if key not in asked:
                raise ConfigError(f"no question {key!r:.60} was asked; choose {', '.join(asked)}")
            question = asked[key]
            texts = [answer] if isinstance(answer, str | int | float) else list(answer or ())
            is_strict = request.kind == "elicitation" or question.options_only
            if len(texts) > 1 and is_strict and question.type != "array":
                raise ConfigError(f"{question.text!r:.60} takes only one answer")
            if texts and question.type == "array":
                _check_bounds(question, len(texts), "choice")
            if texts:
                lists[key] = [checked_answer(question, str(text)) for text in texts]
        for question in request.questions:
            if question.required and question.id not in lists:
                raise ConfigError(f"{question.text!r:.60} needs an answer")
        if request.kind == "question" and not lists:
            raise ConfigError(f"no answer was given: answer request {request_id}, or deny it")
        self._settle(request_id, Decision("answered", lists), by.name)

    def begin_run(self, profile: str | None) -> None:
        self._profile = profile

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

    def _settle(
        self, request_id: str, decision: Decision, by: str | None = None, for_session: bool = False
    ) -> Decision:
        entry = self._open.pop(request_id)
        entry.decision = decision
        entry.settled.set()
        resolved = ApprovalResolved(request_id=request_id, outcome=decision.outcome, by=by)
        resolved.for_session, resolved.reason = for_session, decision.reason
        for question in entry.request.questions:
            if question.id in decision.answers and not question.secret:
                resolved.answers[question.id] = list(map(encodable, decision.answers[question.id]))
        self._announce(resolved)
        return decision

    def _announce(self, event: Event) -> None:
        self._journal.update(approvals=tuple(self._open))
        self._journal.emit(event)


def checked_answer(question: Question, text: str) -> str:
    """Return the answer as the runtime is to get it, or raise `ConfigError`.

    The error never quotes the answer, which may be a secret.
    """
    is_number = question.type in ("integer", "number")
    if text in question.options and not is_number:
        return text
    if not text.strip():
        raise ConfigError(f"the answer to {question.text!r:.60} is blank")
    if is_number:
        text = text.strip()
        _check_number(question, text)
    elif question.type == "string":
        _check_bounds(question, len(text), "character")
        _check_format(question, text)
    if not question.options_only:
        return text
    word = text.strip().casefold()
    matches = [option for option in question.options if option.casefold() == word]
    if len(matches) != 1:
        choices = clip(", ".join(question.options), 500)
        raise ConfigError(f"the answer to {question.text!r:.60} must be one of: {choices}")
    return matches[0]


def _check_number(question: Question, text: str) -> None:
    must_be = f"the answer to {question.text!r:.60} must be"
    is_whole = question.type == "integer"
    try:
        number = msgspec.json.decode(encodable(text), type=int if is_whole else float)
    except msgspec.DecodeError:
        what = "a whole number, such as 12" if is_whole else "a number, such as 1.5"
        raise ConfigError(f"{must_be} {what}") from None
    _check_bounds(question, number)


def _check_bounds(question: Question, value: float, unit: str | None = None) -> None:
    """With a `unit`, the value is a count of those."""
    if question.minimum is not None and value < question.minimum:
        side, bound = "least", question.minimum
    elif question.maximum is not None and value > question.maximum:
        side, bound = "most", question.maximum
    else:
        return
    rule = f"have at {side} {counted(int(bound), unit)}" if unit else f"be at {side} {bound}"
    raise ConfigError(f"the answer to {question.text!r:.60} must {rule}")


def _check_format(question: Question, text: str) -> None:
    if question.format in _FORMATS:
        shape, what = _FORMATS[question.format]
        try:
            msgspec.convert(encodable(text), shape)
        except msgspec.ValidationError:
            raise ConfigError(f"the answer to {question.text!r:.60} must be {what}") from None


def _digests(request: ApprovalRequested, profile: str | None) -> list[str]:
    keys = ([request.role, profile, request.kind, item] for item in request.covers)
    return [hashlib.sha256(msgspec.json.encode(key)).hexdigest()[:32] for key in keys]


def unknown_request(request_id: str) -> UnknownRequest:
    return UnknownRequest(f"no request {request_id!r:.60} is open in this session")
