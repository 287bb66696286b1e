"""Plays the harness to a runtime, and holds each fact that it reports to what the model got."""

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from anyio.abc import TaskGroup

from harness.conformance.suite import expect, poll, same, within
from harness.events import ApprovalRequested, Event
from harness.runtimes import (
    Activity,
    Decision,
    Delivery,
    End,
    Ending,
    Goal,
    OwnWork,
    Part,
    RunKind,
    Runtime,
    SteerRefused,
)
from harness.runtimes.host_calls import open_host_calls
from harness.runtimes.setup import Setup
from harness.runtimes.tools import Tool, ToolResult, check_arguments, execute
from harness.testing import Prompt, ScriptedModel
from harness.testing.script import Responder, Response
from harness.validation.validator import Validator
from protocol.tasks import background

T = TypeVar("T")


@dataclass
class Conversation:
    """What the harness stores for a session. It is also the session's `Transcript`."""

    thread: str | None = None
    items: list[bytes] = field(default_factory=list)

    async def load(self) -> list[bytes]:
        return list(self.items)

    def append(self, *items: bytes) -> None:
        self.items += items

    def replace(self, items: Sequence[bytes]) -> None:
        self.items = list(items)

    async def flush(self) -> None:
        pass


class IgnoredWork:
    """An `OwnWork` for the suite, whose model starts no work of its own."""

    def report(self, activity: Activity) -> None:
        pass

    def lost_sight(self) -> None:
        pass

    def goal_changed(self, goal: Goal) -> None:
        pass

    def emit(self, event: Event) -> None:
        pass

    async def ask(self, request: ApprovalRequested) -> Decision:
        return Decision("denied")


@dataclass
class WatchedRun:
    """A `Run` that keeps what it is told. A delivery's id is its first part's text."""

    host: "Host"
    id: str
    session: str
    kind: RunKind
    input: Delivery | None
    transcript: Conversation
    offered: list[str]
    facts: list[str] = field(default_factory=list)
    """`entered ID`, `missing ID`, `seen` and `reply TEXT`, in order. Only replies repeat."""
    streamed: str = ""
    events: list[Event] = field(default_factory=list)
    stopping: bool = False
    ends_background: bool = False
    travels: bool = False
    goal: Goal | None = None
    own_work: OwnWork = field(default_factory=IgnoredWork)
    setup: Setup = field(default_factory=Setup)
    output_schema: dict[str, Any] | None = None
    place: str | None = None
    ending: Ending | None = None
    _send: Callable[[Delivery], Awaitable[None]] | None = None
    _waiting: Delivery | None = None

    @property
    def thread(self) -> str | None:
        return self.transcript.thread

    async def steer(self, text: str) -> bool:
        """Push the steer if the runtime has asked for that, or else leave it to be taken.

        False if it is refused.
        """
        self.offered.append(text)
        if self._send:
            with within(self.host.wait_s, "`send` to return"):
                try:
                    await self._send(Delivery(text, (Part(text),)))
                except SteerRefused:
                    self.offered.remove(text)
                    return False
        else:
            self._waiting = Delivery(text, (Part(text),))
        return True

    async def ended(self, status: End = End.COMPLETED, *or_else: End) -> Ending:
        ending = await self.host.until(lambda: self.ending, "`Runtime.run` to return")
        if ending.status not in or_else:
            same(f"the ending {ending.reason}".strip(), str(ending.status), str(status))
        return ending

    async def wait_stopping(self) -> None:
        await poll(lambda: self.stopping)

    async def bind(self, thread: str | None) -> None:
        self.transcript.thread = thread

    def mark(self, place: str) -> None:
        self.place = place

    def watch_files(self, folder: Path) -> None:
        pass

    def accept_steers(self, send: Callable[[Delivery], Awaitable[None]]) -> None:
        self._send = send

    async def take(self) -> Delivery | None:
        delivery, self._waiting = self._waiting, None
        return delivery

    async def checkpoint(self) -> bool:
        return self._waiting is not None

    def pending(self) -> list[str]:
        return list(self.offered)

    def entered(self, delivery_id: str) -> None:
        if delivery_id not in self.offered:
            self.host.breaches.append(f"`entered` names {delivery_id!r}, which is no delivery")
        self._fact(f"entered {delivery_id}")

    def missing(self, delivery_id: str) -> None:
        self._fact(f"missing {delivery_id}")

    def doubtful(self, delivery_id: str) -> None:
        self._fact(f"doubtful {delivery_id}")

    def seen(self, only: Collection[str] | None = None) -> None:
        if only is None:
            only = self.offered
        for text in only:
            asked = any(prompt.count(text) for prompt in self.host.model.prompts)
            if self.kind is RunKind.TURN and f"entered {text}" in self.facts and not asked:
                self.host.breaches.append(f"`seen` came before the model was given {text!r}")
        self._fact("seen")

    def answered(self, delivery_id: str) -> bool:
        since = itertools.dropwhile(f"entered {delivery_id}".__ne__, self.facts)
        return any(fact.startswith("reply ") for fact in since)

    def text(self, delta: str) -> None:
        self._heard("text")
        self.streamed += delta

    def reasoning(self, delta: str) -> None:
        self._heard("reasoning")

    def reply(self, text: str) -> None:
        self._fact(f"reply {text}")

    def emit(self, event: Event) -> None:
        self._heard(event.type)
        self.events.append(event)

    async def wait_goal_held(self, objective: str) -> None:
        """The suite has no goal, so one that the runtime finds must start no turn."""

    def retrying(self, reason: str | None) -> None:
        self._heard("retrying")

    def attach(self, name: str, media_type: str, data: bytes) -> None:
        self._heard("attach")

    async def ask(self, request: ApprovalRequested, *, yield_to_steer: bool = False) -> Decision:
        """The only tools are the suite's own, which do no harm."""
        return Decision("approved")

    async def check_arguments(self, tool: Tool, arguments: object) -> str | None:
        async with aclosing(Validator()) as validator:
            return await check_arguments(tool, arguments, validator)

    async def invoke(self, tool: Tool, arguments: dict[str, Any]) -> ToolResult:
        async with open_host_calls() as host_calls:
            return await execute(tool, arguments, host_calls)

    def _fact(self, fact: str) -> None:
        self._heard(fact)
        earlier = [each for each in self.facts if not each.startswith("reply ")]
        if earlier[-1:] != [fact]:
            self.facts.append(fact)

    def _heard(self, what: str) -> None:
        if self.ending:
            self.host.breaches.append(f"`{what}` was reported after the run had returned")


class Host:
    """Offers the runtime one tool, `hold`, which returns once `held` is set to false."""

    def __init__(
        self, make: Callable[[ScriptedModel], Runtime], model: ScriptedModel, wait_s: float
    ) -> None:
        self.model = model
        self.wait_s = wait_s
        self.breaches: list[str] = []
        self.held = True
        self.calls: list[dict[str, Any]] = []
        self.running_tools = 0
        self.stack = AsyncExitStack()
        self._make = make
        self._ids = itertools.count(1)
        self._sessions: dict[str, Conversation] = {}

    async def reopen(self) -> None:
        """Close the runtime and open a new one, as a restart of the host does."""
        await self.stack.aclose()
        self._runtime = self._make(self.model)
        tool = Tool("hold", "Wait for a while.", {"type": "object"}, self._hold)
        await self.stack.enter_async_context(self._runtime.open([tool]))
        self._tasks: TaskGroup = await self.stack.enter_async_context(background())

    def start(
        self,
        input: str | Sequence[Part] | None,
        *script: Response | Responder,
        session: str = "chat",
        kind: RunKind = RunKind.TURN,
        pending: Sequence[str] = (),
    ) -> WatchedRun:
        self.model.add(*script)
        if isinstance(input, str):
            input = [Part(input)]
        delivery, offered = None, list(pending)
        if input:
            delivery = Delivery(input[0].text or kind.value, tuple(input))
            offered.append(delivery.id)
        stored = self._sessions.setdefault(session, Conversation())
        run = WatchedRun(self, f"run-{next(self._ids)}", session, kind, delivery, stored, offered)
        self._tasks.start_soon(self._carry_out, run)
        return run

    async def prompt_of(self, input: str | Sequence[Part] | None, session: str = "chat") -> Prompt:
        """Complete a whole turn, and return what the model was asked."""
        earlier = len(self.model.prompts)
        await self.start(input, session=session).ended()
        expect(self.model.prompts[earlier:], "the run ended without a call to the model")
        return self.model.prompts[-1]

    async def until(self, find: Callable[[], T | None], what: str) -> T:
        def look() -> T | None:
            expect(not self.breaches, "".join(self.breaches[:1]))
            return find()

        with within(self.wait_s, what):
            return await poll(look)

    async def _carry_out(self, run: WatchedRun) -> None:
        run.ending = await self._runtime.run(run)

    async def _hold(self, arguments: dict[str, Any]) -> str:
        self.calls.append(arguments)
        self.running_tools += 1
        try:
            await poll(lambda: not self.held)
        finally:
            self.running_tools -= 1
        return "the tool's result"


@asynccontextmanager
async def open_host(make: Callable[[ScriptedModel], Runtime], wait_s: float) -> AsyncIterator[Host]:
    async with ScriptedModel() as model:
        host = Host(make, model, wait_s)
        with within(6 * wait_s, "the check to end"):
            async with host.stack:
                await host.reopen()
                yield host
        expect(not host.breaches, "".join(host.breaches[:1]))
