"""The driver protocol, version 1: what a driver may print, and the kit's end of its pipes."""

import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from harness.conformance.suite import Failed
from harness.errors import ConfigError
from harness.queue.text import clip
from protocol import ConnectionClosed, Transport
from protocol.cassettes.recorder import without_log
from protocol.processes import kill_marked
from protocol.tasks import background
from protocol.transports.base import transport_abilities
from protocol.transports.stdio import STDERR_FOLLOWS, child_process

VERSION = 1
MAX_LINES = 1000
MAX_BYTES = 32 * 1024 * 1024
"""The limits of what a driver may print in one check."""

_LOG_CHARS = 1000
_LOG_LINE_CHARS = 250
_HARMLESS_WARNING = "could not create PATH aliases"
"""Codex says this about any home in a temporary folder, and many clients pass its stderr on."""
_SHIPPED = Path(__file__).with_name("drivers")


class Stalled(Failed):
    """The check could not test what it is about, so its advice would mislead."""


class _Line(Struct, frozen=True, tag_field="type", tag=str.lower):
    pass


class Ready(_Line, frozen=True):
    version: Literal[1]
    name: str
    unsupported: dict[str, str] = {}
    """The reason, by the id, area or glob of the checks that the client does not claim to pass."""


class Reply(_Line, frozen=True):
    session: str
    text: str


class Outcome(_Line, frozen=True):
    id: str
    status: Literal["answered", "undelivered", "failed"]
    detail: str | None = None


class Approval(_Line, frozen=True):
    session: str
    request: str


class Stopped(_Line, frozen=True):
    session: str


Line: TypeAlias = Ready | Reply | Outcome | Approval | Stopped
_DECODER = msgspec.json.Decoder(Line)


def driver_command(client: str) -> list[str]:
    """The command line for `client`, whose first word may name a driver that Midturn ships."""
    try:
        words = shlex.split(client)
    except ValueError as error:
        raise ConfigError(f"cannot read the command {client!r}: {error}") from None
    if not words:
        raise ConfigError(f"name a client: {_choices()}")
    shipped = _shipped().get(words[0])
    if shipped:
        # Without -P, a driver's file would hide the library that it is named after.
        return [sys.executable, "-P", str(shipped), *words[1:]]
    return words


def _shipped() -> dict[str, Path]:
    return {path.stem.replace("_", "-"): path for path in sorted(_SHIPPED.glob("[a-z]*.py"))}


def _choices() -> str:
    return f"give {', '.join(_shipped())}, or the command that starts your driver"


class Driver:
    """A running driver. All that it has printed is in `lines`, until it breaks the protocol."""

    def __init__(self, pipes: Transport) -> None:
        self.lines: list[Line] = []
        self.violation: str | None = None
        """How it has broken the protocol."""
        self.ending: str | None = None
        """How it has ended."""
        self._pipes = pipes

    async def tell(self, type: str, **members: object) -> None:
        # The reader notices a driver that has gone, after its last lines.
        with suppress(ConnectionClosed):
            await self._pipes.send(json.dumps({"type": type, **members}).encode())

    async def read(self) -> None:
        try:
            await self._read_lines()
        except Stalled as error:
            self.violation = str(error)
        except ConnectionClosed as error:
            self.ending = without_log(error)

    def log(self) -> str:
        """The end of its stderr, to append to a failure."""
        log = transport_abilities(self._pipes).diagnostics().removeprefix(STDERR_FOLLOWS)
        # Node prints the whole input that it failed on, which would crowd out the error.
        lines = [clip(line, _LOG_LINE_CHARS) for line in log.split("\n")]
        log = "\n".join(line for line in lines if _HARMLESS_WARNING not in line).strip()
        if not log:
            return ""
        return f"{STDERR_FOLLOWS} {log[-_LOG_CHARS:]}"

    async def _read_lines(self) -> None:
        count = size = 0
        while True:
            for line in await self._pipes.receive():
                count, size = count + 1, size + len(line)
                if count > MAX_LINES or size > MAX_BYTES:
                    limits = f"{MAX_LINES} lines or {MAX_BYTES >> 20} MiB"
                    raise Stalled(f"the driver printed over {limits}")
                if line.strip():
                    self.lines.append(self._decode(line))

    def _decode(self, line: bytes) -> Line:
        start = line[:100].decode(errors="replace")
        try:
            decoded: Line = _DECODER.decode(line)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Stalled(
                f"the driver printed {start!r}, which is not in version {VERSION} of the driver "
                f"protocol ({error}); logs belong on stderr"
            ) from None
        if isinstance(decoded, Ready) == bool(self.lines):
            raise Stalled(f"the driver printed {start!r}, but `ready` comes first, and only once")
        return decoded


@asynccontextmanager
async def open_driver(command: Sequence[str], codex: Path, home: Path) -> AsyncIterator[Driver]:
    """Run a driver for the length of the block. All that it has started is ended with it."""
    env = {
        "CODEX_HOME": str(home),
        "PATH": os.pathsep.join([str(codex.parent), *os.get_exec_path()]),
    }
    try:
        async with (
            child_process(
                "the driver", command, _choices(), env=env, max_frame_bytes=MAX_BYTES
            ) as pipes,
            background() as tasks,
        ):
            driver = Driver(pipes)
            tasks.start_soon(driver.read)
            yield driver
    finally:
        # A process can leave the driver's group, but it keeps its environment.
        await kill_marked(f"CODEX_HOME={home}")
