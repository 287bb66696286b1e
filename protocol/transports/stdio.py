"""A child process, such as `codex app-server`, spoken to over its standard streams."""

import os
import re
import shutil
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from protocol.errors import BinaryNotFound, ConnectionClosed
from protocol.redaction import Redactor, secret_variables
from protocol.tasks import background
from protocol.transports.base import MAX_FRAME_BYTES, LineSplitter, Transport

STDERR_KEPT_BYTES = 8 * 1024
STDERR_FOLLOWS = "; its stderr ends with:"
_READ_BYTES = _WRITE_BYTES = 256 * 1024
_EXIT_WAIT_S = 2.0
_BROKEN = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_REMEDY = "install Midturn's `codex` extra, put `codex` on PATH, or give its path"


def find_codex(binary: str | os.PathLike[str] | None = None) -> Path:
    """Return the path of `binary`, else of the packaged Codex, else of the one on PATH.

    Raises `BinaryNotFound`.
    """
    if binary is None:
        with suppress(ImportError, FileNotFoundError):
            from codex_cli_bin import bundled_codex_path

            return Path(bundled_codex_path())
    found = shutil.which(os.path.expanduser(binary or "codex"))
    if found is None:
        raise BinaryNotFound(f"no Codex executable at {os.fspath(binary or 'codex')!r}: {_REMEDY}")
    return Path(found).absolute()


def inherited_environment() -> dict[str, str]:
    """Our environment without our secrets, and without the `MIDTURN_` variables."""
    secret = secret_variables()
    return {
        name: value
        for name, value in os.environ.items()
        if not (name.startswith("MIDTURN_") or name in secret)
    }


class Spawner:
    """Starts programs as children of this process."""

    is_watched = False
    """Whether something else ends those programs if this process dies."""

    async def start(
        self, command: Sequence[str], cwd: str | os.PathLike[str] | None, env: Mapping[str, str]
    ) -> Process:
        """A start that has begun is not cancelled, so that its caller ends the program properly.

        asyncio would kill the program, but not its children, and would not wait for its end.
        """
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=True):
            return await self._launch(command, cwd, env)
        raise AssertionError("nobody cancels this scope")

    async def _launch(
        self, command: Sequence[str], cwd: str | os.PathLike[str] | None, env: Mapping[str, str]
    ) -> Process:
        """It gets a session of its own, so that Ctrl-C reaches the host alone."""
        return await anyio.open_process(command, cwd=cwd, env=env, start_new_session=True)

    def kill_group(self, process: Process) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)


_UNWATCHED = Spawner()
current_spawner = ContextVar("current_spawner", default=_UNWATCHED)
"""A host in a cluster sets one that starts programs through its watchdog."""


class _Child:
    def __init__(self, name: str, process: Process, limit_bytes: int, redactor: Redactor) -> None:
        assert process.stdin and process.stdout
        self.pid = process.pid
        self._name = name
        self._process = process
        self._stdin = process.stdin
        self._stdout = process.stdout
        self._lines = LineSplitter(limit_bytes)
        self._redactor = redactor
        self._log = b""
        self._log_ended = anyio.Event()

    async def send(self, frame: bytes) -> None:
        try:
            # A large frame goes in pieces, or it would be copied whole twice on its way.
            start = 0
            while len(frame) - start > _WRITE_BYTES:
                await self._stdin.send(frame[start : start + _WRITE_BYTES])
                start += _WRITE_BYTES
            await self._stdin.send(frame[start:] + b"\n")
        except _BROKEN as error:
            raise await self._closed_error() from error

    async def receive(self) -> Sequence[bytes]:
        try:
            while True:
                frames = self._lines.feed(await self._stdout.receive(_READ_BYTES))
                if frames:
                    return frames
        except _BROKEN as error:
            raise await self._closed_error() from error

    async def keep_log(self, stderr: ByteReceiveStream) -> None:
        with suppress(*_BROKEN):
            async for chunk in stderr:
                self._log = (self._log + chunk)[-STDERR_KEPT_BYTES:]
        self._log_ended.set()

    def diagnostics(self) -> str:
        """The end of the child's stderr, without secrets, for error messages to quote."""
        log = self._redactor.redact(_COLOURS.sub("", self._log.decode(errors="replace"))).strip()
        if len(self._log) == STDERR_KEPT_BYTES:
            # The cut may have gone through a secret, whose rest could not be recognised.
            log = log.partition("\n")[2] or log[len(log) // 2 :]
        if not log:
            return ""
        return f"{STDERR_FOLLOWS}\n{log}"

    async def _closed_error(self) -> ConnectionClosed:
        with anyio.move_on_after(_EXIT_WAIT_S):
            await self._log_ended.wait()
            await self._process.wait()
        code = self._process.returncode
        if code is None:
            ending = "closed its pipes"
        else:
            ending = f"exited with status {code}"
        return ConnectionClosed(f"{self._name} {ending}{self.diagnostics()}")

    async def end(self, spawner: Spawner) -> None:
        """End of input lets an agent end its commands itself. Killing is for one that hangs."""
        with anyio.move_on_after(_EXIT_WAIT_S), suppress(*_BROKEN):
            await self._stdin.aclose()
            async for _ in self._stdout:
                pass
            await self._process.wait()
        spawner.kill_group(self._process)
        with anyio.move_on_after(_EXIT_WAIT_S):
            await self._process.aclose()


@asynccontextmanager
async def stdio(
    binary: str | os.PathLike[str] | None = None,
    *,
    home: str | os.PathLike[str] | None = None,
    args: Sequence[str] = (),
    env: Mapping[str, str] | None = None,
    max_frame_bytes: int = MAX_FRAME_BYTES,
) -> AsyncIterator[Transport]:
    """Run `codex app-server ARGS` for the length of the block.

    `binary` is looked up by `find_codex`. `home` is its `CODEX_HOME`, and `env` adds to its
    environment. A frame from it that is larger than `max_frame_bytes` is abridged.
    """
    command = [os.fspath(find_codex(binary)), "app-server", *args]
    env = dict(env or {})
    if home is not None:
        env["CODEX_HOME"] = os.path.abspath(os.path.expanduser(home))
    async with child_process(
        "Codex", command, _REMEDY, env=env, max_frame_bytes=max_frame_bytes
    ) as child:
        yield child


@asynccontextmanager
async def child_process(
    name: str,
    command: Sequence[str],
    remedy: str,
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    max_frame_bytes: int = MAX_FRAME_BYTES,
) -> AsyncIterator[Transport]:
    """Run a program that takes and gives one frame a line, for the length of the block.

    `env` adds to its `inherited_environment`. Errors call it `name`, and end in `remedy` if it
    cannot be run.
    """
    environment = inherited_environment() | dict(env or {})
    # Each read allocates a buffer of `_READ_BYTES`. glibc maps and unmaps one of that size every
    # time, which triples the cost of a read, until the process has once freed a larger one.
    bytes(2 * _READ_BYTES)
    spawner = current_spawner.get()
    try:
        process = await spawner.start(command, cwd, environment)
    except OSError as error:
        raise BinaryNotFound(f"cannot run {command[0]}: {error.strerror}; {remedy}") from error
    child = _Child(name, process, max_frame_bytes, Redactor(environment))
    try:
        async with background() as tasks:
            assert process.stderr
            tasks.start_soon(child.keep_log, process.stderr)
            yield child
    finally:
        with anyio.CancelScope(shield=True):
            await child.end(spawner)
