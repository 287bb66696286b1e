"""The `midturn` command as a child process, and a chat's logic without one."""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import asynccontextmanager, suppress

import anyio

from harness.cli.conversation import Conversation
from harness.cli.display import Page
from harness.cli.transcript import Transcript
from protocol import find_codex
from protocol.tasks import background
from tests.watching import WAIT_S, eventually

MIDTURN = [sys.executable, "-m", "harness.cli"]
_OUTSIDE = ("MIDTURN_", "OPENAI_", "CODEX_", "FORCE_COLOR", "TTY_", "COLUMNS", "LINES")
_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


def environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_OUTSIDE)}
    return kept | {"TERM": "xterm", "MIDTURN_CODEX": str(find_codex())}


def midturn(*args, input=b"", **variables):
    done = subprocess.run(
        [*MIDTURN, *map(str, args)], input=input, capture_output=True, env=environment() | variables
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def config_for(model):
    path = model.home / "midturn.toml"
    path.write_text(f"""
        queue.debounce_ms = 0
        codex = {{ home = "{model.home}", cwd = "{model.cwd}", sandbox = "workspace-write" }}
        loop = {{ base_url = "{model.base_url}", model = "scripted" }}
    """)
    return path


class Screen:
    """A child on a pseudo-terminal, and all that it has written there."""

    def __init__(self, process, fd):
        self.process, self.fd, self.raw = process, fd, b""

    @property
    def text(self):
        return _SEQUENCE.sub("", self.raw.decode(errors="replace"))

    def type(self, keys):
        os.write(self.fd, keys.encode())

    async def shows(self, text):
        try:
            await eventually(lambda: text in self.text)
        except TimeoutError:
            raise AssertionError(f"no {text!r} in:\n{self.text}") from None

    async def status(self):
        with anyio.fail_after(WAIT_S):
            return await self.process.wait()

    async def read(self):
        with suppress(OSError):
            while True:
                await anyio.wait_readable(self.fd)
                self.raw += os.read(self.fd, 65536)


def in_terminal(*args):
    return on_terminal([*MIDTURN, *map(str, args)], env=environment())


@asynccontextmanager
async def on_terminal(command, **options):
    ours, theirs = pty.openpty()
    try:
        termios.tcsetwinsize(theirs, (40, 100))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        # In a session of its own, it cannot ask for a secret on the terminal that runs the tests.
        process = await anyio.open_process(command, start_new_session=True, **streams, **options)
        async with process, background() as tasks:
            screen = Screen(process, ours)
            tasks.start_soon(screen.read)
            try:
                yield screen
            finally:
                if process.returncode is None:
                    process.kill()
    finally:
        os.close(ours)
        os.close(theirs)


class Chat:
    def __init__(self, agent):
        self.lines = []
        transcript = Transcript(Page(), lambda text: self.lines.extend(text.plain.split("\n")))
        self.conversation = Conversation(agent, "s", transcript)

    async def type(self, text):
        await self.conversation.enter(text, self.conversation.asking)

    async def shows(self, start):
        try:
            await eventually(lambda: any(line.startswith(start) for line in self.lines))
        except TimeoutError:
            raise AssertionError(f"no {start!r} in {self.lines}") from None


@asynccontextmanager
async def chatting(agent):
    chat = Chat(agent)
    async with agent.events("s") as events, background() as tasks:
        tasks.start_soon(chat.conversation.follow, events, 0, lambda: None)
        yield chat
