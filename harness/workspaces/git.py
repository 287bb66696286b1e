"""Runs the `git` program: with a deadline, without hooks, and no longer than its caller waits."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

from harness.errors import ConfigError

DEADLINE_S = 120.0
MAX_OUTPUT_BYTES = 256 * 1024 * 1024

_EXIT_WAIT_S = 2.0
_COMPLAINT_BYTES = 2000
_SETTINGS = (
    *("-c", f"core.hooksPath={os.devnull}", "-c", "core.fsmonitor="),
    # Many sessions move refs at once, and by default git gives up on a lock after a moment.
    *("-c", "core.filesRefLockTimeout=30000", "-c", "core.packedRefsTimeout=30000"),
    *("-c", "reftable.lockTimeout=30000"),
)
_IDENTITY = {
    "GIT_AUTHOR_NAME": "Midturn",
    "GIT_AUTHOR_EMAIL": "midturn@localhost",
    "GIT_COMMITTER_NAME": "Midturn",
    "GIT_COMMITTER_EMAIL": "midturn@localhost",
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
    """The variables that say where the user's git settings are."""
    return {name: value for name, value in os.environ.items() if name.startswith("GIT_CONFIG_")}


async def git(
    *arguments: str,
    cwd: Path,
    variables: Mapping[str, str],
    stdin: bytes = b"",
    max_bytes: int = MAX_OUTPUT_BYTES,
) -> bytes:
    """Its output. No `GIT_` variable is inherited, since one could name the user's index."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment = {**inherited, **_IDENTITY, "LC_ALL": "C", **variables}
    command = [find_git(), *_SETTINGS, *arguments]
    try:
        # In a session of its own, so that Ctrl-C in a terminal does not cut a save short.
        process = await anyio.open_process(
            command, cwd=cwd, env=environment, start_new_session=True
        )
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
    if process.returncode != 0:
        said = " ".join(complaint.decode(errors="replace").split())
        raise WorktreeError(f"git {arguments[0]} failed: {said or process.returncode}")
    return bytes(output)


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
