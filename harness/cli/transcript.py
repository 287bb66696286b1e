"""Turns a session's events into the chat's lines.

The agent's words are always indented, and every line of Midturn's own starts with a mark in the
first column, so the agent cannot draw a receipt or an approval.
"""

import secrets
from collections.abc import Callable

from rich.text import Text

from harness import events, wording
from harness.cli.display import Page, one_line, outcome, safe, state_style, tool_label
from harness.queue.model import RunKind, State
from harness.queue.text import clip

AGENT = Text("  ")
_BAR = Text("│ ", "yellow")
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_PLAN_MARKS = {"completed": "[x]", "inProgress": "[>]"}
_JOBS = {RunKind.REVIEW: "The review", RunKind.COMPACT: "The compaction"}
_ECHO_CHARS = 2000
_OUTPUT_LINES = 3


class Transcript:
    """Finished lines go to `write`. What is still changing is in `partial` and `activity()`."""

    def __init__(self, page: Page, write: Callable[[Text], None]) -> None:
        self._page = page
        self._write = write
        # An id must differ from every id of an earlier start, or it would count as a duplicate.
        self._prefix = f"{secrets.token_hex(4)}#"
        self._numbered = 0
        self._written: list[str] = []
        self._block = ""
        self._run: RunKind | None = None
        self._job: str | None = None
        """The id of the review or the compaction that runs."""
        self._tools: dict[str, str] = {}
        self.unsettled: dict[str, events.ReceiptChanged] = {}
        self.partial = ""
        """The line that the agent is writing."""

    # The user's side

    def next_id(self) -> str:
        """Return the id for the next message that is typed."""
        self._numbered += 1
        return self.full_id(str(self._numbered))

    def full_id(self, number: str) -> str:
        """Return the id of the message that is shown as `#number`."""
        return f"{self._prefix}{number}"

    def short(self, text: str) -> str:
        """With this chat's ids as `#1`, `#2` and so on."""
        return text.replace(self._prefix, "#")

    def typed(self, text: str, id: str | None = None) -> None:
        """Echo what was typed, with its number if it became the message `id`."""
        gutter = Text.assemble(("> ", "bold cyan"))
        if id:
            gutter.append(f"{self.short(id)} ", "cyan")
        self._put("typed", gutter, safe(clip(text, _ECHO_CHARS), "bold"))

    def note(self, text: str, style: str = "") -> None:
        """Write a line of Midturn's own."""
        self._put("midturn", Text("· ", style or "dim"), safe(text, style), Text("· ", "dim"))

    def request(self, request: events.ApprovalRequested) -> None:
        """The whole of the command or the diff, since that is what is approved."""
        title = request.summary
        if request.kind == "question":
            title = wording.REQUEST_TITLES["question"]
        self._block = ""
        self._put("request", Text("┌ ", "yellow"), safe(title, "bold yellow"), _BAR)
        if request.detail:
            self._detail(request)
        if not request.questions:
            lines = request.detail.count("\n") + 1
            what = "this"
            if lines > 10:
                what = f"all {lines:,} lines above"
            if request.offers_session:
                more = "/approve session allows the same from now on. /deny REASON says why not."
                self._put("request", _BAR, Text(more, "dim"), _BAR)
            self._ask(f"Allow {what}? Enter y or n. Anything else is sent as a message.")

    def _detail(self, request: events.ApprovalRequested) -> None:
        for line in request.detail.removesuffix("\n").split("\n"):
            style = ""
            if request.kind == "file_change":
                style = _DIFF_STYLES.get(line[:1], "")
            self._put("request", _BAR, safe(line, style), _BAR)

    def patch(self, text: str) -> None:
        """Write a patch, with its added and removed lines in colour."""
        for line in text.removesuffix("\n").split("\n"):
            self._put("midturn", _BAR, safe(line, _DIFF_STYLES.get(line[:1], "")), _BAR)

    def question(self, question: events.Question) -> None:
        """Show `question` with its options."""
        self._put("request", _BAR, safe(question.text, "bold"), _BAR)
        for number, option in enumerate(question.options, 1):
            self._put("request", _BAR, safe(f"{number}. {option}"), _BAR)
        if question.options:
            self._ask("Enter a number or your own words. /deny declines.")
        else:
            self._ask("Enter your answer. /deny declines.")

    def _ask(self, text: str) -> None:
        self._put("request", Text("└ ", "yellow"), Text(text, "yellow"))

    # The session's side

    def show(self, event: events.Event) -> None:
        """Write the lines for `event`, if it has any."""
        match event:
            case events.TextDelta() if self._run in (RunKind.TURN, RunKind.AGENT):
                *lines, self.partial = (self.partial + event.text).split("\n")
                self._written += lines
                self._say(lines)
            case events.Reply() | events.Commentary():
                self._end_message(event.text)
            case events.ReplySuperseded():
                self._cut_off()
            case events.ReceiptChanged():
                self._receipt(event)
            case events.OutsideMessage():
                self.note(f"From another client: {clip(event.text, _ECHO_CHARS)}")
            case events.RunStarted():
                self._run = event.kind
            case events.DeliveryMade() if self._run in _JOBS and self._job is None:
                self._job = event.messages[0]
            case events.RunEnded():
                self._cut_off()
                self._run = self._job = None
            case events.ToolStarted():
                self._tools[event.call] = tool_label(event)
            case events.ToolEnded():
                self._tools.pop(event.call, None)
                self._tool(event)
            case events.PlanUpdated():
                steps = (f"{_PLAN_MARKS.get(s.status, '[ ]')} {s.text}" for s in event.steps)
                self.note("\n".join(("Plan:", *steps)))
            case events.Attachment():
                self.note(f"{wording.of_attachment(event)} It is not shown here.")
            case events.Notice() if event.code != "undone":  # The reply to `/undo` says more.
                self.note(event.text, "yellow")

    @property
    def running(self) -> bool:
        return self._run is not None

    @property
    def mid_message(self) -> bool:
        """Whether the last line that was written is the agent's."""
        return self._block == "agent"

    def activity(self) -> list[tuple[str, str]]:
        """What goes on, and where each unsettled message stands, as styles and words."""
        parts = []
        if self._run:
            parts.append(("", wording.RUN_ACTIVITIES[self._run]))
        for state in State.SEEN, State.SENT, State.QUEUED:
            here = (r for r in self.unsettled.values() if r.state is state and r.id != self._job)
            names = " ".join(map(self._name, here))
            if names:
                parts.append((state_style(state), f"{names} {state}"))
        return parts + [("", f"$ {label}") for label in self._tools.values()]

    def _receipt(self, receipt: events.ReceiptChanged) -> None:
        before = self.unsettled.get(receipt.id)
        name = self._name(receipt)
        if receipt.state is State.HANDLED:
            self.note(self.short(receipt.reply or ""))
        elif receipt.state.final:
            self.unsettled.pop(receipt.id, None)
            mark = "✗ "
            if receipt.state is State.ANSWERED:
                mark = "✓ "
            self._put("midturn", Text(mark, state_style(receipt.state)), self._ending(receipt))
        else:
            self.unsettled[receipt.id] = receipt
            if receipt.fallback and not (before and before.fallback):
                why = wording.FALLBACKS[receipt.fallback]
                self.note(f"{name} waits for the next run: {why}", "yellow")

    def _ending(self, receipt: events.ReceiptChanged) -> Text:
        if receipt.id != self._job or self._run is None:
            return Text.assemble(f"{self._name(receipt)} ", outcome(receipt))
        if receipt.state is State.ANSWERED:
            return Text(f"{_JOBS[self._run]} is done.")
        return Text(f"{_JOBS[self._run]}: {outcome(receipt).plain}")

    def _name(self, receipt: events.ReceiptChanged) -> str:
        """A review, a compaction and a message from before a restart have no number."""
        if receipt.id.startswith(self._prefix):
            return self.short(receipt.id)
        if receipt.preview:
            return f'"{one_line(receipt.preview, 30)}"'
        return one_line(receipt.id)

    def _tool(self, tool: events.ToolEnded) -> None:
        line = Text(tool_label(tool), "blue")
        if tool.status == "skipped":
            line.append("  (skipped: a message was waiting)", "yellow")
        elif tool.status == "failed":
            line.append("  (failed)", "red")
        elif tool.status != "completed":
            line.append(f"  ({wording.TOOL_STATUSES[tool.status]})", "yellow")
        self._put("tool", Text("$ ", "blue"), line)
        if tool.status == "skipped":
            return
        lines = tool.output.strip().splitlines()
        shown = [one_line(line) for line in lines[:_OUTPUT_LINES]]
        if len(lines) > _OUTPUT_LINES:
            shown.append("…")
        if shown:
            self._put("tool", AGENT, Text("\n".join(shown), "dim"))

    def _end_message(self, text: str) -> None:
        """The text is the authority: it need not have been streamed, or not like this."""
        lines, written = text.split("\n"), self._written
        self._written, self.partial = [], ""
        if lines[: len(written)] == written:
            del lines[: len(written)]
        if lines and not lines[-1]:
            lines.pop()
        self._say(lines)

    def _cut_off(self) -> None:
        if self._written or self.partial:
            self._put("agent", AGENT, safe(self.partial.rstrip()).append(" [cut off]", "dim"))
            self._written, self.partial = [], ""

    def _say(self, lines: list[str]) -> None:
        if lines:
            shown = (safe(line.removesuffix("\r")) for line in lines)
            self._put("agent", AGENT, Text("\n").join(shown))

    def _put(self, block: str, gutter: Text, body: Text, again: Text | None = None) -> None:
        """A blank line sets each kind of block apart, but a command keeps its response close."""
        if block != self._block and (self._block, block) != ("typed", "midturn"):
            self._write(Text())
        self._block = block
        self._write(Text("\n").join(self._page.rows(gutter, body, again)))
