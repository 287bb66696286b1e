"""Where `midturn chat` reads and writes: an interactive terminal, or plain pipes."""

import codecs
import os
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial

import anyio
from prompt_toolkit import Application
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.layout import BufferControl, FormattedTextControl, HSplit, Layout, Window
from prompt_toolkit.layout.processors import ConditionalProcessor, PasswordProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import get_term_environment_variable
from rich.text import Text

from harness.cli.conversation import Asking, Conversation
from harness.cli.display import Page, safe
from harness.cli.output import logs_diverted
from harness.cli.transcript import AGENT
from protocol.messages import MAX_INPUT_CHARS
from protocol.tasks import background

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAME_S = 0.1
_PARTIAL_ROWS = 8
_PARTIAL_CHARS = 4000
_MAX_ACTIONS = 1000
_QUIET = "ansibrightblack"


class Terminal:
    """An interactive chat: finished lines scroll above an input line that always takes keys."""

    def __init__(self, page: Page) -> None:
        self._page = page
        self._finished: list[Text] = []
        self._asked: Asking | None = None
        self._shown: Asking | None = None
        self._begun = False
        self._buffer = Buffer(on_text_changed=self._edited)
        hidden = ConditionalProcessor(PasswordProcessor(), Condition(self._secret))
        rows = [
            Window(FormattedTextControl(self._partial), dont_extend_height=True),
            Window(
                BufferControl(self._buffer, input_processors=[hidden]),
                dont_extend_height=True,
                wrap_lines=True,
                get_line_prefix=self._prefix,
            ),
            Window(FormattedTextControl(self._status), height=1),
        ]
        output = Vt100_Output.from_pty(sys.stdout, get_term_environment_variable())
        # Without asking where the cursor is, it takes the rows that it needs and no more.
        output.enable_cpr = False
        color_depth = None
        if page.no_color:
            color_depth = ColorDepth.MONOCHROME
        self._app: Application[None] = Application(
            Layout(HSplit(rows)),
            key_bindings=self._keys(),
            erase_when_done=True,
            min_redraw_interval=0.02,
            before_render=self._flush,
            color_depth=color_depth,
            output=output,
        )

    def write(self, text: Text) -> None:
        """Print `text` above the input line at the next redraw."""
        self._finished.append(text)
        self.redraw()

    def redraw(self) -> None:
        """Have the screen drawn again soon."""
        self._app.invalidate()

    async def run(self, conversation: Conversation) -> None:
        """Pass what is typed to `conversation`, until the user leaves."""
        self._conversation = conversation
        self._send, actions = anyio.create_memory_object_stream[Callable[[], Awaitable[None]]](
            _MAX_ACTIONS
        )
        self._leave = anyio.Event()

        async def act() -> None:
            async for action in actions:
                await action()

        async def leave() -> None:
            await self._leave.wait()
            await conversation.finish()
            tasks.cancel_scope.cancel()

        try:
            with self._send, actions, self._showing_logs():
                async with background() as tasks:
                    for task in (act, leave, self._animate):
                        tasks.start_soon(task)
                    await self._app.run_async(handle_sigint=False, set_exception_handler=False)
        except EOFError:
            pass
        finally:
            self._print()

    def _showing_logs(self) -> AbstractContextManager[None]:
        """A log line that went straight to this terminal would land in what is being typed."""
        if not sys.stderr.isatty():
            return nullcontext()
        return logs_diverted(lambda line: self.write(Text(line, "dim")))

    async def _animate(self) -> None:
        while True:
            await anyio.sleep(_FRAME_S)
            if self._conversation.busy:
                self.redraw()

    # Keys

    def _keys(self) -> KeyBindings:
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        keys.add("c-c")(self._interrupt)
        keys.add("c-d", filter=Condition(lambda: not self._buffer.text))(self._end_of_input)
        keys.add("c-z")(lambda event: event.app.suspend_to_background())
        for chord in ("c-j",), ("escape", "enter"):
            keys.add(*chord)(lambda _: self._buffer.insert_text("\n"))
        return keys

    def _enter(self, _: KeyPressEvent) -> None:
        if self._queue(partial(self._conversation.enter, self._buffer.text, self._addressee())):
            self._clear(remember=not self._secret())

    def _interrupt(self, _: KeyPressEvent) -> None:
        if self._conversation.busy:
            self._queue(self._conversation.stop)
        elif self._buffer.text:
            self._clear(remember=False)
        else:
            self._conversation.transcript.note("Nothing is running. Ctrl-D leaves.")

    def _end_of_input(self, _: KeyPressEvent) -> None:
        async def leave() -> None:
            self._leave.set()

        self._queue(leave)

    def _queue(self, action: Callable[[], Awaitable[None]]) -> bool:
        try:
            self._send.send_nowait(action)
        except anyio.WouldBlock:
            return False
        return True

    def _clear(self, *, remember: bool) -> None:
        self._buffer.reset(append_to_history=remember)
        self._begun = False

    def _edited(self, buffer: Buffer) -> None:
        self._asked = self._addressee()
        self._begun = bool(buffer.text)

    def _addressee(self) -> Asking | None:
        """What the line is for: whatever was on show when its first key was pressed."""
        if self._begun:
            return self._asked
        return self._shown

    def _secret(self) -> bool:
        asked = self._addressee()
        return bool(asked and asked.question and asked.question.secret)

    # Drawing

    def _flush(self, app: Application[None]) -> None:
        if self._finished:
            app.renderer.erase()
            self._print()
        self._shown = self._conversation.asking

    def _print(self) -> None:
        finished, self._finished = self._finished, []
        if finished:
            self._page.print(Text("\n").join(finished), soft_wrap=True)

    def _partial(self) -> str:
        transcript = self._conversation.transcript
        if not transcript.partial:
            return ""
        rows = self._page.rows(AGENT, safe(transcript.partial[-_PARTIAL_CHARS:]))
        text = "".join(f"{row.plain}\n" for row in rows[-_PARTIAL_ROWS:])
        if transcript.mid_message:
            return text
        return f"\n{text}"

    def _prefix(self, line: int, wraps: int) -> StyleAndTextTuples:
        asked = self._addressee()
        if asked is None:
            style, label = "bold ansicyan", "> "
        elif asked.question:
            style, label = "bold ansiyellow", "answer> "
        else:
            style, label = "bold ansiyellow", "y/n> "
        if line or wraps:
            label = " " * len(label)
        return [(style, label)]

    def _status(self) -> StyleAndTextTuples:
        conversation = self._conversation
        if not conversation.busy:
            return [(_QUIET, "  Enter sends · /help · Ctrl-D leaves")]
        mark = _SPINNER[int(time.monotonic() / _FRAME_S) % len(_SPINNER)]
        parts = conversation.transcript.activity()
        if conversation.leaving:
            parts.insert(0, ("yellow", "leaving when done"))
        elif conversation.asking:
            mark, parts[:1] = "?", [("yellow", "waiting for you")]
        line: StyleAndTextTuples = [("ansicyan", f"{mark} ")]
        for colour, words in parts:
            style = _QUIET
            if colour:
                style = f"ansi{colour}"
            line += [(style, words), (_QUIET, " · ")]
        return [*line, (_QUIET, "Ctrl-C stops")]


class Piped:
    """A chat without a terminal: a line of input is a message, and the end of input leaves."""

    def __init__(self, page: Page) -> None:
        self._page = page

    def write(self, text: Text) -> None:
        """Print `text` at once."""
        self._page.print(text, soft_wrap=True)

    def redraw(self) -> None:
        """Only finished lines are shown."""

    async def run(self, conversation: Conversation) -> None:
        """Pass each line of input to `conversation`, and then wait for the outcomes."""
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
