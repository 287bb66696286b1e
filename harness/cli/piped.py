"""The chat without a terminal: a line of input is a message, and the end of input leaves."""

import codecs
import os
import sys
from contextlib import suppress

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
        decoder, begun = codecs.getincrementaldecoder("utf-8-sig")("surrogateescape"), ""
        while True:
            data = await _read(sys.stdin.fileno())
            if not data:
                break
            # These lines were written before any request that they themselves bring about.
            asked = conversation.asking
            *lines, begun = (begun + decoder.decode(data)).split("\n")
            begun = begun[: 2 * MAX_INPUT_CHARS]  # Enough to be rejected as too long.
            for line in lines:
                await conversation.enter(line.removesuffix("\r"), asked)
        await conversation.enter(begun + decoder.decode(b"", True), conversation.asking)
        await conversation.finish()


async def _read(fd: int) -> bytes:
    """No thread reads, since one that waits for input would keep the process from exiting."""
    await anyio.lowlevel.checkpoint()
    with suppress(PermissionError):  # A file cannot be polled, and never keeps a reader waiting.
        await anyio.wait_readable(fd)
    return os.read(fd, 64 * 1024)
