"""The chat without a terminal: a line of input is a message, and the end of input leaves."""

import sys
from typing import TextIO

import anyio
from rich.text import Text

from harness.cli.conversation import Conversation
from harness.cli.display import Page
from protocol.messages import MAX_INPUT_CHARS


class Piped:
    def __init__(self, page: Page) -> None:
        self._page = page

    def write(self, text: Text) -> None:
        self._page.print(text, soft_wrap=True)

    def redraw(self) -> None:
        """Only finished lines are shown."""

    async def run(self, conversation: Conversation) -> None:
        # Not `sys.stdin` itself: Python cannot exit while an abandoned thread holds its lock.
        source = open(  # noqa: SIM115
            sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False
        )
        while line := await anyio.to_thread.run_sync(_read, source, abandon_on_cancel=True):
            await conversation.enter(line.removesuffix("\n"), conversation.asking)
        await conversation.finish()


def _read(source: TextIO) -> str:
    """Of a line that is too long, only enough is kept for the harness to reject it."""
    line = rest = source.readline(MAX_INPUT_CHARS + 1)
    while len(rest) > MAX_INPUT_CHARS and not rest.endswith("\n"):
        rest = source.readline(MAX_INPUT_CHARS + 1)
    return line
