"""What happens in `midturn demo`, and how it is judged: by the prompts that the model received."""

import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import NamedTuple

import anyio

from harness.agent import Harness
from harness.cli.scripted import loop_model, shell_tool, unlabelled
from harness.errors import MidturnError
from harness.events import DeliveryMade, Event, ReceiptChanged, RunEnded, ToolEnded, ToolStarted
from harness.queue.model import Fallback, State, Via
from harness.queue.settings import QueueSettings
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.contract import SKIPPED
from harness.runtimes.loop import LoopRuntime
from harness.testing import Gate, Prompt, ScriptedModel, shell

SESSION = "demo"
COMPACTION = "/compact"


class Line(NamedTuple):
    id: str
    sender: str
    text: str


TASK = Line("#1", "ana", "Run the tests, then deploy")
BURST = (
    Line("#2", "ben", "Wait, don't deploy yet"),
    Line("#3", "ben", "Staging is down"),
    Line("#4", "ana", "OK, only report the results"),
    Line("#5", "ana", "And keep it short"),
)
LATE = Line("#6", "ben", "Staging is back")
ANSWERED = (TASK, *BURST, LATE)
GO = Line("#7", "ana", "Yes, deploy")
STOP = Line("#8", "ben", "/stop")
LINES = (*ANSWERED, GO)

_TESTS, _DEPLOY = "sh test.sh", "sh deploy.sh"
_PASSED = "3 tests passed"
# The tests last until the story lets them end, so that a slow machine tells the same story.
_FILES = {
    "test.sh": f"for n in $(seq 600); do [ -e hold ] || break; sleep 0.1; done; echo {_PASSED}\n",
    "hold": "",
    "deploy.sh": "for n in $(seq 600); do echo $n >> uploaded; sleep 0.1; done\n",
}
_QUIET_WINDOW_MS = 1000
_TYPING_S = 0.25
_BEAT_S = 0.6
_STEP_WAIT_S = 30


class Check(NamedTuple):
    claim: str
    holds: bool


@dataclass(frozen=True)
class Sighting:
    """A message in the model's prompts."""

    first_call: int | None
    copies: int
    """The most that one prompt held."""


class Story:
    """Make it inside the event loop, then open `model`, then `harness()`."""

    def __init__(self, *, on_loop: bool) -> None:
        self.on_loop = on_loop
        self.receipts: dict[str, ReceiptChanged] = {}
        self._events: list[Event] = []
        self._changed = anyio.Event()
        self._summary = Gate()
        self._deployed_unasked = False
        self._deployed_after_stop = False
        commands = [shell(_TESTS)]
        if on_loop:
            commands.append(shell(_DEPLOY))
        self.model = ScriptedModel(
            commands,
            "All 3 tests pass. I have not deployed.",
            [self._summary, "The tests pass. The deploy is on hold."],
            "Good. Shall I deploy now?",
            shell(_DEPLOY),
        )

    def harness(self, binary: str | None) -> Harness:
        model, queue = self.model, QueueSettings(debounce_ms=_QUIET_WINDOW_MS)
        for name, text in _FILES.items():
            (model.cwd / name).write_text(text)
        if self.on_loop:
            loop = LoopRuntime(loop_model(model))
            return Harness(loop, queue=queue, tools=[shell_tool(model.cwd, _TESTS, _DEPLOY)])
        # The only command is the constant above, and many containers cannot start the sandbox.
        codex = CodexRuntime(
            binary=binary,
            home=model.home,
            cwd=model.cwd,
            sandbox="danger-full-access",
            approval_policy="never",
        )
        return Harness(codex, queue=queue)

    async def follow(self, events: AsyncIterator[Event], show: Callable[[Event], None]) -> None:
        async for event in events:
            if isinstance(event, ReceiptChanged):
                self.receipts[event.id] = event
            self._events.append(event)
            show(event)
            self._changed.set()
            self._changed = anyio.Event()

    async def burst(self, agent: Harness) -> None:
        await _send(agent, TASK)
        await self._until("the command to start", lambda: self._count(ToolStarted) > 0)
        await anyio.sleep(_BEAT_S)
        for line in BURST:
            await _send(agent, line)
            await anyio.sleep(_TYPING_S)
        if not self.on_loop:  # The loop asks for steers itself, once the tool has ended.
            await self._until("the steer to be sent", lambda: self._left_queue(BURST[-1].id))
        await anyio.sleep(_BEAT_S)
        (self.model.cwd / "hold").unlink()
        await self._until("the answer", lambda: self._settled(TASK, *BURST))
        await anyio.sleep(_BEAT_S)

    async def fallback(self, agent: Harness) -> None:
        await agent.compact(SESSION, message_id=COMPACTION)
        await self._until("the compaction to start", lambda: self._left_queue(COMPACTION))
        await anyio.sleep(_BEAT_S)
        await _send(agent, LATE)
        await self._until("the message to fall back", self._fell_back)
        await anyio.sleep(2 * _BEAT_S)
        self._summary.release()
        await self._until("the followup's answer", lambda: self._settled(LATE))

    async def stop(self, agent: Harness) -> None:
        uploaded = self.model.cwd / "uploaded"
        self._deployed_unasked = uploaded.exists()
        started = self._count(ToolStarted)
        await _send(agent, GO)
        await self._until("the deploy to be asked for", lambda: self._count(ToolStarted) > started)
        with anyio.move_on_after(_STEP_WAIT_S) as waiting:
            while not uploaded.exists():
                await anyio.sleep(0.05)
        if waiting.cancelled_caught:
            raise MidturnError(f"waited {_STEP_WAIT_S} s for the deploy; try `midturn doctor`")
        await anyio.sleep(_BEAT_S)
        await _send(agent, STOP)
        await self._until("the stop", lambda: self._settled(GO))
        so_far = uploaded.read_text()
        await anyio.sleep(_BEAT_S)
        self._deployed_after_stop = uploaded.read_text() != so_far

    def sighting(self, line: Line) -> Sighting:
        copies = [_texts(prompt).count(line.text) for prompt in self.model.prompts]
        first = next((n for n, found in enumerate(copies, 1) if found), None)
        return Sighting(first, max(copies, default=0))

    def checks(self) -> list[Check]:
        burst = tuple(line.id for line in BURST)
        steers = [
            event.messages
            for event in self._events
            if isinstance(event, DeliveryMade) and event.via is Via.STEER
            if set(event.messages) & set(burst)
        ]
        second = self.steered_prompt
        late = self.receipts[LATE.id]
        checks = [
            Check("The command ran to its end", any(_PASSED in r for r in second.tool_results)),
            Check("Four messages became one steer", steers == [burst]),
            Check(
                "The model's next call held all four, in order",
                _texts(second) == [line.text for line in (TASK, *BURST)],
            ),
            Check(
                "The message sent during the compaction ran after it",
                (late.via, late.fallback) == (Via.FOLLOWUP, Fallback.COMPACT)
                and self.sighting(LATE).first_call == 4,
            ),
            Check(
                "The stop ended the deploy, which wrote nothing more",
                self.receipts[GO.id].state is State.INTERRUPTED and not self._deployed_after_stop,
            ),
            Check(
                "Every other message was answered, and no prompt held one twice",
                all(self.receipts[line.id].state is State.ANSWERED for line in ANSWERED)
                and all(self.sighting(line).copies == 1 for line in LINES),
            ),
        ]
        if self.on_loop:
            ended = [event.status for event in self._events if isinstance(event, ToolEnded)]
            skipped = ended[1:2] == ["skipped"] and second.tool_results[1:] == [SKIPPED]
            untouched = not self._deployed_unasked
            checks.insert(1, Check("The first deploy was skipped", skipped and untouched))
        return checks

    @property
    def steered_prompt(self) -> Prompt:
        """The model's second call, which is the first that can hold the burst."""
        return next(iter(self.model.prompts[1:]), Prompt({}))

    def _count(self, kind: type[Event]) -> int:
        return sum(isinstance(event, kind) for event in self._events)

    def _left_queue(self, id: str) -> bool:
        return id in self.receipts and self.receipts[id].state is not State.QUEUED

    def _fell_back(self) -> bool:
        return LATE.id in self.receipts and self.receipts[LATE.id].fallback is not None

    def _settled(self, *lines: Line) -> bool:
        return all(
            line.id in self.receipts and self.receipts[line.id].state.final for line in lines
        )

    async def _until(self, what: str, condition: Callable[[], bool]) -> None:
        with anyio.move_on_after(_STEP_WAIT_S):
            while not condition():
                for event in self._events:
                    if isinstance(event, RunEnded) and event.status == "failed":
                        raise MidturnError(f"a run {event.status}: {event.reason}")
                await self._changed.wait()
            return
        raise MidturnError(f"waited {_STEP_WAIT_S} s for {what}; try `midturn doctor`")


async def _send(agent: Harness, line: Line) -> None:
    await agent.submit(SESSION, line.text, sender=line.sender, message_id=line.id)


def _texts(prompt: Prompt) -> list[str]:
    return [unlabelled(text) for text in prompt.user_texts]


def read_out(prompt: Prompt) -> list[tuple[str, str]]:
    """The conversation in a prompt, as who speaks and what, without Codex's own preamble."""
    rows = []
    for item in prompt.input:
        alone = Prompt({"input": [item]})
        if item.get("type") == "function_call":
            rows.append(("tool call", json.loads(item["arguments"])["cmd"]))
        rows += [("result", text.strip().rpartition("\n")[2]) for text in alone.tool_results]
        rows += [("user", text.replace("\n", " ")) for text in alone.user_texts]
    return rows
