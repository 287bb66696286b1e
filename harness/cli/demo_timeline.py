"""Draws the demo: a row for each event as it happens, and then the evidence."""

import time

from rich.console import RenderableType
from rich.padding import Padding
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from harness import events
from harness.cli.demo_story import COMPACTION, LINES, Check, Story, read_out
from harness.cli.display import NO_STEER, Page, count, safe, state_style, tool_label
from harness.queue.model import RunKind, State, Via

_ACTORS = {"midturn": "bold cyan", "model": "magenta", "tool": "blue"}
_INDENT = Text("  ")
_TABLE_CELLS = 78


class Timeline:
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

    def show(self, event: events.Event) -> None:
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
        if before is None:
            self._row(receipt.sender or "", safe(f'{receipt.id} "{receipt.preview}"'))
        if receipt.fallback and not (before and before.fallback):
            text = f"{receipt.id} keeps its place: {NO_STEER[receipt.fallback]}"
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
        page = self._page
        self.heading("What the model saw in its second call")
        for who, text in read_out(self._story.steered_prompt):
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
