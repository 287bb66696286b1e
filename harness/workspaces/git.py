"""Runs the `git` program: with a deadline, without hooks, and no longer than its caller waits."""

import os
import re
import shutil
import signal
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process
from anyio.to_thread import run_sync

from harness.errors import ConfigError
from protocol.processes import marked
from protocol.transports.stdio import current_spawner, inherited_environment

DEADLINE_S = 120.0
MAX_OUTPUT_BYTES = 256 * 1024 * 1024
EMAIL = "midturn@localhost"

_EXIT_WAIT_S = 2.0
_COMPLAINT_BYTES = 2000
_MARK = "MIDTURN_GIT_MARK"
_USERS_VARIABLES = ("GIT_CONFIG_", "GIT_SSH", "GIT_SSL_", "GIT_ASKPASS", "GIT_LFS_", "GIT_PROXY_")
_SETTINGS = (
    *("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor="),
    # Many sessions move refs at once, and by default git gives up on a lock after a moment.
    *("-c", "core.filesRefLockTimeout=30000", "-c", "core.packedRefsTimeout=30000"),
    *("-c", "reftable.lockTimeout=30000"),
)
_IDENTITY = {
    "GIT_AUTHOR_NAME": "Midturn",
    "GIT_AUTHOR_EMAIL": EMAIL,
    "GIT_COMMITTER_NAME": "Midturn",
    "GIT_COMMITTER_EMAIL": EMAIL,
}


class WorktreeError(ConfigError):
    """A worktree cannot be made, read or changed. The message says why."""


class TooMuchOutput(WorktreeError):
    def __init__(self, command: str, beginning: bytes) -> None:
        super().__init__(f"git {command} wrote more than {len(beginning):,} bytes")
        self.beginning = beginning


def find_git() -> str:
    found = shutil.which("git")
    if found is None:
        raise WorktreeError("worktrees need the git program, which is not on PATH; install it")
    return os.path.abspath(found)


def users_settings() -> dict[str, str]:
    """The variables that say where the user's git settings are, and how to reach a remote."""
    return {name: value for name, value in os.environ.items() if name.startswith(_USERS_VARIABLES)}


def as_variables(settings: Mapping[str, str]) -> dict[str, str]:
    """The environment that gives git these settings."""
    variables = {"GIT_CONFIG_COUNT": str(len(settings))} if settings else {}
    for number, (name, value) in enumerate(settings.items()):
        variables |= {f"GIT_CONFIG_KEY_{number}": name, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def joined(records: Iterable[bytes]) -> bytes:
    """The input of a command that is given `-z`."""
    return b"".join(record + b"\0" for record in records)


def split(output: bytes) -> list[bytes]:
    """The records of a command that was given `-z`."""
    return output.split(b"\0")[:-1]


def readable(path: bytes) -> str:
    return path.decode(errors="replace")


def one_line(text: str) -> str:
    """Control characters would reach the terminal of whoever reads the log."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text).split())


def some_of(paths: Iterable[bytes]) -> str:
    """The first few, for a message."""
    names = sorted(paths)
    text = ", ".join(repr(readable(name)) for name in names[:5])
    if len(names) > 5:
        text += f" and {len(names) - 5:,} more"
    return text


class Git:
    """Runs git for the worktrees under one root.

    A git can outlive a host that is killed, and would then disturb the next host's work. Among
    several hosts, the watchdog ends it. A single host has none, and so ends its predecessor's.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.repository_turn = anyio.Lock()
        """Held while a session makes something in a repository that another could make too."""
        # Taken now, since a call may come from a task of the user's.
        self._spawner = current_spawner.get()
        self._mark = str(root)
        with suppress(OSError):  # A container may have another folder under the same path.
            self._mark += f":{root.parent.stat().st_ino}"
        self._may_have_leftovers = not self._spawner.is_watched
        self._ending_leftovers = anyio.Lock(fast_acquire=True)

    async def run(
        self,
        *arguments: str,
        cwd: Path,
        variables: Mapping[str, str],
        stdin: bytes = b"",
        max_bytes: int = MAX_OUTPUT_BYTES,
        ok: Container[int] = (0,),
    ) -> bytes:
        """Its output. No `GIT_` variable is inherited, since one could name the user's index."""
        await self._end_leftovers()
        environment = {k: v for k, v in inherited_environment().items() if not k.startswith("GIT_")}
        environment |= {**_IDENTITY, "LC_ALL": "C", "GIT_TERMINAL_PROMPT": "0", **variables}
        if not self._spawner.is_watched:
            environment[_MARK] = self._mark
        command = [find_git(), *_SETTINGS, *arguments]
        if arguments[0] == "config":  # It runs no program, and would list ours as the user's.
            command = [find_git(), *arguments]
        try:
            process = await self._spawner.start(command, cwd, environment)
        except OSError as error:
            raise WorktreeError(f"cannot run git in {cwd}: {error.strerror}") from error
        output, complaint = bytearray(), bytearray()
        try:
            with anyio.move_on_after(DEADLINE_S) as waiting:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_feed, process, stdin)
                    tasks.start_soon(_keep_end, process.stderr, complaint)
                    assert process.stdout
                    async for chunk in process.stdout:
                        output += chunk
                        if len(output) > max_bytes:
                            tasks.cancel_scope.cancel()
                            break
                    await process.wait()
        finally:
            with anyio.CancelScope(shield=True):
                await _end(process)
        if waiting.cancelled_caught:
            raise WorktreeError(f"git {arguments[0]} did not finish in {DEADLINE_S:g} s")
        if len(output) > max_bytes:
            raise TooMuchOutput(arguments[0], bytes(output[:max_bytes]))
        if process.returncode not in ok:
            said = " ".join(complaint.decode(errors="replace").split())
            raise WorktreeError(f"git {arguments[0]} failed: {said or process.returncode}")
        return bytes(output)

    async def _end_leftovers(self) -> None:
        """Before our first call. No live host has our mark, since we hold the state directory."""
        async with self._ending_leftovers:
            for number in signal.SIGTERM, signal.SIGKILL:
                with anyio.move_on_after(_EXIT_WAIT_S):
                    while self._may_have_leftovers:
                        self._may_have_leftovers = await run_sync(_signal_all, self._mark, number)
            self._may_have_leftovers = False


def _signal_all(mark: str, number: int) -> bool:
    """Signal every process that has the mark, and return whether there was one."""
    found = False
    for process in marked([f"{_MARK}={mark}"]):
        with suppress(OSError):
            os.kill(process.pid, number)
            found = True
    return found


async def _feed(process: Process, data: bytes) -> None:
    assert process.stdin
    with suppress(anyio.BrokenResourceError, OSError):  # Its exit status says why it left.
        if data:
            await process.stdin.send(data)
        await process.stdin.aclose()


async def _keep_end(stream: ByteReceiveStream | None, kept: bytearray) -> None:
    assert stream
    async for chunk in stream:
        kept += chunk
        del kept[:-_COMPLAINT_BYTES]


async def _end(process: Process) -> None:
    """Asked to end, git removes its lock files. Closing kills one that does not."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.terminate()
    with anyio.move_on_after(_EXIT_WAIT_S):
        await process.aclose()
