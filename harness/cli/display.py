"""What `demo` and `chat` draw alike. Nothing here is read as markup or as an escape sequence."""

import io
import json
import shlex
import sys
from contextlib import suppress
from itertools import chain, repeat
from pathlib import PurePath

from rich.console import Console
from rich.text import Text

from harness import wording
from harness.cli.output import plain
from harness.events import ReceiptChanged, ToolEnded, ToolStarted
from harness.queue.model import State
from harness.queue.text import clip

_STYLES = {
    State.QUEUED: "yellow",
    State.SENT: "cyan",
    State.SEEN: "blue",
    State.ANSWERED: "green",
    State.HANDLED: "green",
    State.FAILED: "red",
    State.REJECTED: "red",
}
_MIN_BODY_CELLS = 8


class Page(Console):
    """Standard output."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        super().__init__(markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        """Rich would exit from inside a task. As an error, this closes the harness in order."""
        self.quiet = True
        raise BrokenPipeError(32, "Broken pipe")

    def rows(self, gutter: Text, body: Text, again: Text | None = None) -> list[Text]:
        """`body` beside `gutter`, wrapped in a terminal. Later rows get `again`, or blanks."""
        again = again or Text(" " * gutter.cell_len)
        if self.is_terminal:
            rows = body.wrap(self, max(self.width - gutter.cell_len - 1, _MIN_BODY_CELLS))
        else:
            rows = body.split(allow_blank=True)
        gutters = chain([gutter], repeat(again))
        return [Text.assemble(left, row) for left, row in zip(gutters, rows, strict=False)]

    def put(self, gutter: Text, body: Text, again: Text | None = None) -> None:
        """Print what `rows` gives."""
        self.print(Text("\n").join(self.rows(gutter, body, again)), soft_wrap=True)


def safe(text: str, style: str = "") -> Text:
    """Make `text` safe for a terminal, and give it `style`."""
    return Text(plain(text), style)


def one_line(text: str, limit: int = 200) -> str:
    """Make `text` safe, and fit it on one line of `limit` characters."""
    return clip(" ".join(plain(text[: 4 * limit]).split()), limit)


def count(number: int, noun: str) -> str:
    """Put `number` before `noun`, in the singular or the plural."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def state_style(state: State) -> str:
    """Return the colour in which `state` is drawn."""
    return _STYLES.get(state, "yellow")


def outcome(receipt: ReceiptChanged) -> Text:
    """Where a message stands, how it went to the model, and why."""
    text = Text.assemble((receipt.state, state_style(receipt.state)))
    if receipt.via and not receipt.reason and receipt.state is not State.QUEUED:
        text.append(f" {wording.VIA_PHRASES[receipt.via]}".rstrip())
    if receipt.reason:
        text.append(f": {plain(receipt.reason)}")
    elif receipt.fallback:
        text.append(f", because {wording.FALLBACKS[receipt.fallback]}")
    if receipt.reason and receipt.in_history:
        text.append(" (later runs will still read it)")
    if receipt.redelivered:
        text.append(" (sent again after a crash)")
    return text


def tool_label(tool: ToolStarted | ToolEnded) -> str:
    """A shell command as a person would type it, or else the tool and its detail."""
    if tool.name == "shell":
        return one_line(_without_shell(tool.detail))
    if tool.name == "exec_command":
        with suppress(ValueError, RecursionError):
            match json.loads(tool.detail):
                case {"cmd": str(command)}:
                    return one_line(command)
    return one_line(f"{tool.name} {tool.detail}")


def _without_shell(command_line: str) -> str:
    with suppress(ValueError):
        match shlex.split(command_line[:4000]):
            case [shell, "-c" | "-lc", command] if PurePath(shell).name in ("sh", "bash", "zsh"):
                return command
    return command_line
