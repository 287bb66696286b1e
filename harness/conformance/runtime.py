"""Checks for any implementation of the runtime contract.

`Host` stands in for the harness, and compares each fact that the runtime reports with what the
model received. The checks follow it.
"""

import itertools
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from harness.conformance.report import Report
from harness.conformance.suite import (
    WAIT_S,
    Checks,
    Progress,
    expect,
    judge,
    poll,
    run_suite,
    same,
    select,
    within,
)
from harness.conformance.under_test import PIXEL
from harness.events import ApprovalRequested, Commentary, Event, ToolEnded, ToolStarted
from harness.queue.model import Route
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
    Unanswered,
)
from harness.runtimes.host_calls import open_host_calls
from harness.runtimes.setup import Setup
from harness.runtimes.tools import Tool, ToolResult, check_arguments, execute
from harness.testing import Fail, Gate, Prompt, Say, ScriptedModel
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
    unanswered: Sequence[Unanswered] = ()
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

    def routes(self) -> tuple[Route, ...]:
        return ()

    async def left_threads(self) -> list[str]:
        return []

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

    def move_marks(self, places: Mapping[str, str]) -> None:
        pass  # These checks leave nothing unanswered, so no mark is ever removed.

    def taken_out(self) -> None:
        self.unanswered = ()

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


checks = Checks[Host]()


async def check_runtime(
    make: Callable[[ScriptedModel], Runtime],
    *,
    only: Collection[str] = (),
    baseline: Collection[str] = (),
    on_result: Progress = lambda _: None,
) -> Report:
    """Check a runtime against the contract. The options are those of `check_codex`.

    `make` returns a new, unopened runtime that calls the given model. Each check has a model of
    its own, and calls `make` with it again to imitate a restart.
    """
    return await run_suite(
        "Runtime contract",
        select(checks, only),
        lambda check: judge(check, open_host(make, WAIT_S)),
        baseline=baseline,
        on_result=on_result,
    )


async def _in_tool(host: Host) -> WatchedRun:
    run = host.start("<first>", lambda prompt: prompt.call("hold", {"key": 7}), "the answer")
    await host.until(lambda: host.calls or run.ending, "the host's tool to be called")
    same("the tool's calls", host.calls, [{"key": 7}])
    return run


async def _in_model_call(host: Host) -> tuple[WatchedRun, Gate]:
    gate = Gate()
    run = host.start("<first>", [gate, "the answer"])
    await host.until(lambda: host.model.prompts, "a call to the model")
    return run, gate


async def _entered_is_true(host: Host, run: WatchedRun, text: str) -> None:
    reports = [fact for fact in run.facts if fact in (f"entered {text}", f"missing {text}")]
    entered = reports[-1:] == [f"entered {text}"]
    copies = (await host.prompt_of("<second>")).count(text)
    if entered:
        expect(copies == 1, f"{text} counts as entered, but the next prompt has {copies} of it")
    else:
        expect(not copies, f"{text} counts as not entered, but the next prompt has {copies} of it")


@checks.add("runtime.answer")
async def answer(host: Host) -> None:
    """A run reports entered, seen and its reply, in that order, and completes."""
    run = host.start("<first>", "the answer")
    await run.ended()
    same("the facts", run.facts, ["entered <first>", "seen", "reply the answer"])


@checks.add("runtime.seen")
async def seen(host: Host) -> None:
    """Nothing counts as seen while the model is silent."""
    run, _ = await _in_model_call(host)
    await anyio.sleep(0.1)
    expect("seen" not in run.facts, "`seen` came before the model had produced any output")
    run.stopping = True
    await run.ended(End.INTERRUPTED)


@checks.add("runtime.stream")
async def stream(host: Host) -> None:
    """Text is passed on while it streams, and adds up to the reply."""
    gate = Gate()
    run = host.start("<first>", Say("one two three", gate=gate))
    await host.until(lambda: run.streamed, "the first text")
    gate.release()
    await run.ended()
    same("the text", run.streamed, "one two three")


@checks.add("runtime.parts")
async def parts(host: Host) -> None:
    """Every part of a delivery reaches the model, in order, with its images."""
    prompt = await host.prompt_of([Part("<one>", (PIXEL,)), Part("<two>")])
    same("the parts", re.findall("<one>|<two>", "".join(prompt.user_texts)), ["<one>", "<two>"])
    same("images in the prompt", len(prompt.images), 1)


@checks.add("runtime.history")
async def history(host: Host) -> None:
    """A session's history lasts over runs, and over a restart."""
    await host.prompt_of("<first>")
    await host.prompt_of("<second>")
    await host.reopen()
    prompt = await host.prompt_of("<third>")
    same(
        "copies of each earlier input", [prompt.count("<first>"), prompt.count("<second>")], [1, 1]
    )


@checks.add("runtime.sessions")
async def sessions(host: Host) -> None:
    """One session runs while another waits, and does not see it."""
    run, gate = await _in_model_call(host)
    prompt = await host.prompt_of("<other>", session="other")
    expect(not prompt.count("<first>"), "one session's input is in another's prompt")
    gate.release()
    await run.ended()
    same("the waiting run's last fact", run.facts[-1:], ["reply the answer"])


@checks.add("runtime.continuation")
async def continuation(host: Host) -> None:
    """A run with no input calls the model on the history as it stands."""
    await host.start("<first>", []).ended()
    run = host.start(None, "the answer", pending=["<first>"])
    await run.ended()
    same(
        "copies of the input in each prompt",
        [p.count("<first>") for p in host.model.prompts],
        [1, 1],
    )
    same("the facts", run.facts[-2:], ["seen", "reply the answer"])


@checks.add("runtime.tool")
async def tool(host: Host) -> None:
    """A host's tool runs between its two events, and the model gets its result."""
    run = await _in_tool(host)
    host.held = False
    await run.ended()
    results = "".join(host.model.prompts[-1].tool_results)
    expect("the tool's result" in results, "the model did not get the tool's result")
    events = [e for e in run.events if isinstance(e, ToolStarted | ToolEnded)]
    same("the tool's events", [e.type for e in events], ["tool.started", "tool.ended"])
    same("the call that ended", events[1].call, events[0].call)


@checks.add("runtime.commentary")
async def commentary(host: Host) -> None:
    """What the model says on its way to a tool is commentary, and no reply."""
    host.held = False
    run = host.start("<first>", lambda prompt: ["let me look", prompt.call("hold")], "the answer")
    await run.ended()
    same("the replies", [f for f in run.facts if f.startswith("reply")], ["reply the answer"])
    same("commentary", [e.text for e in run.events if isinstance(e, Commentary)], ["let me look"])


@checks.add("runtime.steer")
async def steer(host: Host) -> None:
    """A steer during a tool lets it finish, then enters once and is seen in the same run."""
    run = await _in_tool(host)
    expect(await run.steer("<note>"), "the steer was refused")
    host.held = False
    await run.ended()
    prompt = host.model.prompts[-1]
    same("copies of the steer in the prompt", prompt.count("<note>"), 1)
    expect("the tool's result" in "".join(prompt.tool_results), "the tool was cut off")
    same("the last facts", run.facts[-3:], ["entered <note>", "seen", "reply the answer"])


@checks.add("runtime.late-steer")
async def late_steer(host: Host) -> None:
    """A steer during the last answer is in the history exactly if it is reported as entered."""
    gate = Gate()
    run = host.start("<first>", Say("the first answer", gate=gate))
    await host.until(lambda: run.streamed, "the first text")
    await run.steer("<note>")
    gate.release()
    await run.ended()
    await _entered_is_true(host, run, "<note>")


@checks.add("runtime.stop")
async def stop(host: Host) -> None:
    """A run that is stopped in a model call returns as interrupted, and the session goes on."""
    run, _ = await _in_model_call(host)
    run.stopping = True
    await run.ended(End.INTERRUPTED)
    await _entered_is_true(host, run, "<first>")


@checks.add("runtime.stop-tool")
async def stop_tool(host: Host) -> None:
    """A stopped run ends its tool before it returns, and is truthful about a waiting steer."""
    run = await _in_tool(host)
    await run.steer("<note>")
    run.stopping = True
    await run.ended(End.INTERRUPTED)
    expect(not host.running_tools, "the tool still runs after the run has returned")
    await _entered_is_true(host, run, "<note>")


@checks.add("runtime.failure")
async def failure(host: Host) -> None:
    """A model that breaks off fails the run with a reason, and the session goes on."""
    host.model.default = ["half an answer", Fail(message="the model broke")]
    run = host.start("<first>")
    expect((await run.ended(End.FAILED)).reason, "the ending has no reason")
    host.model.default = "OK"
    await _entered_is_true(host, run, "<first>")


@checks.add("runtime.blocked")
async def blocked(host: Host) -> None:
    """A usage limit and a failed login end the run as blocked."""
    for host.model.default in Fail(429, code="usage_limit_reached"), Fail(401):
        await host.start("<first>").ended(End.BLOCKED)


@checks.add("runtime.review")
async def review(host: Host) -> None:
    """A review gives the model its instructions, and replies once."""
    await host.prompt_of("<first>")
    run = host.start("<look>", "the findings", kind=RunKind.REVIEW)
    await run.ended()
    same("copies of the instructions in the prompt", host.model.prompts[-1].count("<look>"), 1)
    same("the facts", run.facts, ["entered <look>", "seen", "reply the findings"])


@checks.add("runtime.compact")
async def compact(host: Host) -> None:
    """A compaction is reported as entered and seen, and its summary is in later prompts."""
    await host.prompt_of("<first>")
    run = host.start("", "<summary>", kind=RunKind.COMPACT)
    await run.ended()
    same("the first facts", run.facts[:2], ["entered compact", "seen"])
    expect("<summary>" in str((await host.prompt_of("<second>")).input), "the summary is not used")


@checks.add("runtime.recover")
async def recover(host: Host) -> None:
    """After a restart, a recovery tells stored deliveries from lost ones, with no model call."""
    await host.prompt_of("<first>")
    await host.reopen()
    run = host.start(None, kind=RunKind.RECOVER, pending=["<first>", "<lost>"])
    await run.ended(End.LOST, End.COMPLETED)  # A runtime may know how its last turn ended.
    same("the facts", set(run.facts) - {"reply OK"}, {"entered <first>", "seen", "missing <lost>"})
    same("calls to the model", len(host.model.prompts), 1)
