"""`midturn demo`: steering and stopping, shown on the real Codex and a scripted model.

`Story` sends the messages, and judges the result by the prompts that the model received. `Timeline`
draws a row for each event as it happens, and then the evidence.
"""

import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Annotated, NamedTuple, TypeAlias

import anyio
import typer
from rich.console import RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from harness import events, wording
from harness.agent import Harness
from harness.cli.display import Page, count, one_line, safe, state_style, tool_label
from harness.cli.options import reporting
from harness.cli.scripted_trial import loop_model, shell_tool, unlabelled
from harness.config import Config
from harness.config.type_checks import check_value
from harness.errors import ConfigError, MidturnError
from harness.queue.model import Fallback, RunKind, State, Via
from harness.queue.settings import QueueSettings
from harness.runtimes.codex import CodexRuntime
from harness.runtimes.contract import SKIPPED
from harness.runtimes.loop import LoopRuntime
from harness.testing import Gate, Prompt, ScriptedModel, shell
from protocol import find_codex
from protocol.tasks import Signal, background

_SCRIPTED = "The model is scripted, so this needs no account, key or network."
_VERSION_WAIT_S = 5

SESSION = "demo"
COMPACTION = "/compact"

_ACTORS = {"midturn": "bold cyan", "model": "magenta", "tool": "blue"}
_INDENT = Text("  ")
_TABLE_CELLS = 78


def command(
    runtime: Annotated[str, typer.Option(metavar="NAME", help="codex or loop.")] = "codex",
    codex: Annotated[
        str | None, typer.Option(metavar="PATH", help="The binary. Default: the one Midturn uses.")
    ] = None,
) -> None:
    """Watch messages steer and stop a running agent. Needs no account, key or network.

    Exits 1 if an outcome is wrong.
    """
    with reporting("demo"):
        on_loop = check_value(Config, "runtime", runtime, "--runtime") == "loop"
        if on_loop and codex:
            raise ConfigError("--codex is for --runtime codex, not loop")
        anyio.run(_demo, Page(), on_loop, codex)


async def _demo(page: Page, on_loop: bool, binary: str | None) -> None:
    story = Story(on_loop=on_loop)
    async with (
        story.model as model,
        story.harness(binary) as agent,
        agent.events(SESSION) as stream,
        background() as tasks,
    ):
        runtime = "the in-process loop"
        if not on_loop:
            runtime = await _name(binary, model.home)
        page.put(Text(), Text.assemble(("Midturn demo", "bold cyan"), f", on {runtime}"))
        page.put(Text(), Text(_SCRIPTED, "dim"))
        timeline = Timeline(page, story)

        async def send(line: Line) -> None:
            # A command has no receipt until it is done, which can be after what it causes.
            timeline.said(line)
            await agent.submit(SESSION, line.text, sender=line.sender, message_id=line.id)

        tasks.start_soon(story.follow, stream, timeline.show)
        live = Live(
            console=page, get_renderable=timeline.progress, auto_refresh=False, transient=True
        )
        with ExitStack() as drawing:
            if page.is_interactive:
                drawing.enter_context(live)
            async with background() as spinner:
                spinner.start_soon(_animate, live)
                timeline.heading("1. Four messages arrive while a command runs")
                await story.burst(send)
                timeline.heading("2. A message arrives during a compaction")
                await story.fallback(agent, send)
                timeline.heading("3. Someone says stop while a command runs")
                await story.stop(send)
        checks = story.checks()
        timeline.evidence(checks)
    wrong = sum(not check.holds for check in checks)
    if wrong:
        raise MidturnError(f"{wrong} of {len(checks)} checks failed; try `midturn conformance`")
    page.line()
    again = "midturn chat --scripted"
    if on_loop:
        again += " --runtime loop"
    page.put(Text(), Text.assemble("Now try it yourself: ", (again, "bold")))


async def _name(binary: str | None, home: Path) -> str:
    version = ""
    with anyio.move_on_after(_VERSION_WAIT_S):
        environment = os.environ | {"CODEX_HOME": str(home)}
        done = await anyio.run_process(
            [find_codex(binary), "--version"], stdin=DEVNULL, env=environment, check=False
        )
        version = one_line(done.stdout.decode(errors="replace"), 40).removeprefix("codex-cli ")
    return f"the real Codex {version}".strip()


async def _animate(live: Live) -> None:
    while live.is_started:
        live.refresh()
        await anyio.sleep(0.08)


class Line(NamedTuple):
    """One message of the story."""

    id: str
    sender: str
    text: str


Send: TypeAlias = Callable[[Line], Awaitable[None]]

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
    """A claim about the run, and whether it held."""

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
        self.receipts: dict[str, events.ReceiptChanged] = {}
        self._events: list[events.Event] = []
        self._changed = Signal()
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
        """Make the harness, on the Codex `binary` or on the loop, and the scripts that it runs."""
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

    async def follow(
        self, stream: AsyncIterator[events.Event], show: Callable[[events.Event], None]
    ) -> None:
        """Record the events of `stream` for the checks, and pass each to `show`."""
        async for event in stream:
            if isinstance(event, events.ReceiptChanged):
                self.receipts[event.id] = event
            self._events.append(event)
            show(event)
            self._changed.notify()

    async def burst(self, send: Send) -> None:
        """Send four messages while a command runs."""
        await send(TASK)
        await self._until("the command to start", lambda: self._count(events.ToolStarted) > 0)
        await anyio.sleep(_BEAT_S)
        for line in BURST:
            await send(line)
            await anyio.sleep(_TYPING_S)
        if not self.on_loop:  # The loop asks for steers itself, once the tool has ended.
            await self._until("the steer to be sent", lambda: self._left_queue(BURST[-1].id))
        await anyio.sleep(_BEAT_S)
        (self.model.cwd / "hold").unlink()
        await self._until("the answer", lambda: self._settled(TASK, *BURST))
        await anyio.sleep(_BEAT_S)

    async def fallback(self, agent: Harness, send: Send) -> None:
        """Send a message during a compaction."""
        await agent.compact(SESSION, message_id=COMPACTION)
        await self._until("the compaction to start", lambda: self._left_queue(COMPACTION))
        await anyio.sleep(_BEAT_S)
        await send(LATE)
        await self._until("the message to fall back", self._fell_back)
        await anyio.sleep(2 * _BEAT_S)
        self._summary.release()
        await self._until("the followup's answer", lambda: self._settled(LATE))

    async def stop(self, send: Send) -> None:
        """Stop a run in the middle of its command."""
        uploaded = self.model.cwd / "uploaded"
        self._deployed_unasked = uploaded.exists()
        started = self._count(events.ToolStarted)
        await send(GO)
        await self._until(
            "the deploy to be asked for", lambda: self._count(events.ToolStarted) > started
        )
        with anyio.move_on_after(_STEP_WAIT_S) as waiting:
            while not uploaded.exists():
                await anyio.sleep(0.05)
        if waiting.cancelled_caught:
            raise MidturnError(f"waited {_STEP_WAIT_S} s for the deploy; try `midturn doctor`")
        await anyio.sleep(_BEAT_S)
        await send(STOP)
        await self._until("the stop", lambda: self._settled(GO))
        so_far = uploaded.read_text()
        await anyio.sleep(_BEAT_S)
        self._deployed_after_stop = uploaded.read_text() != so_far

    def sighting(self, line: Line) -> Sighting:
        """Find `line` in the model's prompts."""
        copies = [_texts(prompt).count(line.text) for prompt in self.model.prompts]
        first = next((n for n, found in enumerate(copies, 1) if found), None)
        return Sighting(first, max(copies, default=0))

    def checks(self) -> list[Check]:
        """Judge the finished story."""
        burst = tuple(line.id for line in BURST)
        steers = [
            event.messages
            for event in self._events
            if isinstance(event, events.DeliveryMade) and event.via is Via.STEER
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
            ended = [event.status for event in self._events if isinstance(event, events.ToolEnded)]
            skipped = ended[1:2] == ["skipped"] and second.tool_results[1:] == [SKIPPED]
            untouched = not self._deployed_unasked
            checks.insert(1, Check("The first deploy was skipped", skipped and untouched))
        return checks

    @property
    def steered_prompt(self) -> Prompt:
        """The model's second call, which is the first that can hold the burst."""
        return next(iter(self.model.prompts[1:]), Prompt({}))

    def _count(self, kind: type[events.Event]) -> int:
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
                    if isinstance(event, events.RunEnded) and event.status == "failed":
                        raise MidturnError(f"a run {event.status}: {event.reason}")
                await self._changed.wait()
            return
        raise MidturnError(f"waited {_STEP_WAIT_S} s for {what}; try `midturn doctor`")


def _texts(prompt: Prompt) -> list[str]:
    return [unlabelled(text) for text in prompt.user_texts]


def _conversation_rows(prompt: Prompt) -> list[tuple[str, str]]:
    """The conversation in a prompt, as who speaks and what, without Codex's own preamble."""
    rows = []
    for item in prompt.input:
        alone = Prompt({"input": [item]})
        if item.get("type") == "function_call":
            rows.append(("tool call", json.loads(item["arguments"])["cmd"]))
        rows += [("result", text.strip().rpartition("\n")[2]) for text in alone.tool_results]
        rows += [("user", text.replace("\n", " ")) for text in alone.user_texts]
    return rows


class Timeline:
    """Draws `story` on `page`."""

    def __init__(self, page: Page, story: Story) -> None:
        self._page = page
        self._story = story
        self._began = time.monotonic()
        self._known: dict[str, events.ReceiptChanged] = {}
        self._unread: list[tuple[str, ...]] = []
        self._compacting = False
        self._spinner = Spinner("dots", style="cyan")

    def heading(self, text: str) -> None:
        self._page.line()
        self._page.put(Text(), Text(text, "bold"))

    def progress(self) -> RenderableType:
        """The line under the timeline, with the state of each message that has no outcome."""
        open_ones = [r for r in self._known.values() if r.id != COMPACTION and not r.state.final]
        states = (Text.assemble(f"{r.id} ", (r.state, state_style(r.state))) for r in open_ones)
        self._spinner.update(text=Text("  ").join(states))
        return Padding(self._spinner, (1, 0, 0, 2))

    def said(self, line: Line) -> None:
        self._row(line.sender, Text(f'{line.id} "{line.text}"'))

    def show(self, event: events.Event) -> None:
        """Draw the row for `event`, if it has one."""
        match event:
            case events.ReceiptChanged() if event.id != COMPACTION:
                self._receipt(event)
            case events.DeliveryMade() if COMPACTION not in event.messages:
                self._delivery(event)
            case events.RunStarted(kind=RunKind.COMPACT):
                self._compacting = True
                self._row("midturn", Text("starts a compaction of the history"))
            case events.RunEnded() if self._compacting:
                self._compacting = False
                self._row("midturn", Text(f"the compaction has {event.status}"))
            case events.RunEnded(status="interrupted"):
                self._row("midturn", Text("has stopped the run and its command", "bold green"))
            case events.ToolStarted():
                self._row("model", safe(f"asks to run `{tool_label(event)}`"))
            case events.ToolEnded(status="skipped"):
                text = f"`{tool_label(event)}` is skipped, because messages are waiting"
                self._row("tool", safe(text, "bold yellow"))
            case events.ToolEnded():
                text = f"`{tool_label(event)}` {event.status}: {event.output.strip()}"
                self._row("tool", safe(text.removesuffix(": ")))
            case events.Reply() if not self._compacting:
                self._row("model", safe(f'"{event.text}"'))

    def _receipt(self, receipt: events.ReceiptChanged) -> None:
        before = self._known.get(receipt.id)
        self._known[receipt.id] = receipt
        if receipt.fallback and not (before and before.fallback):
            text = f"{receipt.id} keeps its place: {wording.FALLBACKS[receipt.fallback]}"
            self._row("midturn", Text(text, "bold yellow"))
        read = (State.SEEN, State.ANSWERED)
        for ids in list(self._unread):
            if all(id in self._known and self._known[id].state in read for id in ids):
                self._unread.remove(ids)
                self._row("model", Text(f"has seen {' '.join(ids)}"))

    def _delivery(self, delivery: events.DeliveryMade) -> None:
        ids = " ".join(delivery.messages)
        if delivery.messages not in self._unread:
            self._unread.append(delivery.messages)
        if delivery.via is Via.START:
            self._row("midturn", Text(f"starts a run with {ids}"))
        elif delivery.via is not Via.STEER:
            self._row("midturn", Text(f"starts a {delivery.via} run with {ids}"))
        else:
            self._row("midturn", Text(f"sends {ids} as one steer", "bold green"))

    def _row(self, actor: str, text: Text) -> None:
        clock = f"{time.monotonic() - self._began:6.1f}s  "
        gutter = Text.assemble((clock, "dim"), (f"{actor:9}", _ACTORS.get(actor, "bold")))
        self._page.put(gutter, text)

    def evidence(self, checks: list[Check]) -> None:
        """Draw the model's prompt, each message's outcome, and `checks`."""
        page = self._page
        self.heading("What the model saw in its second call")
        for who, text in _conversation_rows(self._story.steered_prompt):
            page.put(Text(f"  {who:11}", "dim"), safe(text))
        self.heading("Each message's outcome")
        self._outcomes()
        self.heading("Checks")
        for claim, holds in checks:
            if holds:
                page.put(Text("  ok     ", "green"), Text(claim))
            else:
                page.put(Text("  WRONG  ", "bold red"), Text(claim))

    def _outcomes(self) -> None:
        table = Table(box=None, header_style="dim", pad_edge=False)
        for title in ("", "message", "state", "via", "fallback", "model saw it"):
            table.add_column(title, no_wrap=True)
        for line in LINES:
            receipt, sighting = self._story.receipts[line.id], self._story.sighting(line)
            state = Text(receipt.state, state_style(receipt.state))
            saw = "never"
            if sighting.copies > 1:
                saw = count(sighting.copies, "time")
            elif sighting.first_call:
                saw = f"in call {sighting.first_call}"
            table.add_row(line.id, line.text, state, receipt.via, receipt.fallback or "-", saw)
            if self._page.width < _TABLE_CELLS:
                via = f"via {receipt.via}"
                if receipt.fallback:
                    via += f" ({receipt.fallback})"
                row = Text.assemble(state, f" {via}; the model saw it {saw}")
                self._page.put(Text(f"  {line.id}  "), row)
        if self._page.width >= _TABLE_CELLS:
            for segments in self._page.render_lines(table, pad=False):
                row = Text.assemble(*((each.text, each.style or "") for each in segments))
                row.rstrip()
                self._page.print(_INDENT + row, soft_wrap=True)
