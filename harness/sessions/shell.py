"""Runs a profile's shell commands, `setup` and `publish`, outside the sandbox.

Nothing that such a command starts outlives it, however it ends. A file watcher that `setup` left
behind would otherwise run the agent's code with the host's permissions.
"""

import os
import secrets
import signal
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process
from anyio.to_thread import run_sync

from harness.errors import ConfigError
from protocol.processes import kill_marked, marked
from protocol.redaction import Redactor
from protocol.tasks import background
from protocol.transports.stdio import current_spawner, inherited_environment

MAX_OUTPUT_CHARS = 3000

_KEPT_BYTES = 16 * 1024
_MARK = "MIDTURN_COMMAND_MARK"
_EXIT_WAIT_S = 2
_POLL_S = 0.02
# The command's two streams become one. Only the outer shell keeps the real stderr, whose end
# therefore shows that the command is over, even if something that it started still holds stdout.
_WRAPPER = '(exec /bin/sh -c "$0" 2>&1 </dev/null); exit $?'


class CommandFailed(ConfigError):
    """The message is `ending`, which says how the command ended, and the end of its output."""

    def __init__(self, ending: str, output: str = "") -> None:
        self.ending = ending
        if output:
            ending += f", and printed:\n{output}"
        super().__init__(ending)


class Shell:
    def __init__(self, host_mark: Mapping[str, str]) -> None:
        """By the variables in `host_mark`, the next host finds and ends what a killed one left."""
        self._spawner = current_spawner.get()
        self._host_mark = host_mark

    async def run(
        self, name: str, command: str, cwd: Path, limit_s: float, variables: Mapping[str, str] = {}
    ) -> str:
        """Run `command`, and return the end of its output. Errors call it the `name` command.

        Raises `CommandFailed` unless it exits with status 0 within `limit_s`.
        """
        mark = secrets.token_hex(8)
        inherited = inherited_environment()
        environment = {**inherited, **variables, **self._host_mark, _MARK: mark}
        output = bytearray()
        try:
            arguments = ["/bin/sh", "-c", _WRAPPER, command]
            process = await self._spawner.start(arguments, cwd, environment)
        except OSError as error:
            raise CommandFailed(f"the {name} command could not be started: {error}") from error
        assert process.stdout and process.stderr
        try:
            async with background() as tasks:
                tasks.start_soon(_keep_end, process.stdout, output)
                with anyio.move_on_after(limit_s) as waiting:
                    await _keep_end(process.stderr, bytearray())
        finally:
            with anyio.CancelScope(shield=True):
                await self._end(process, f"{_MARK}={mark}", output)
        text = _readable(output, Redactor(inherited))
        if waiting.cancelled_caught:
            raise CommandFailed(f"the {name} command took over {limit_s:g} s", text)
        if process.returncode != 0:
            ending = f"the {name} command failed with status {process.returncode}"
            raise CommandFailed(ending, text)
        return text

    async def _end(self, process: Process, mark: str, output: bytearray) -> None:
        """SIGTERM comes first, so that git and package managers remove their lock files."""
        assert process.stdout
        with anyio.move_on_after(_EXIT_WAIT_S):
            found = await run_sync(_terminate, mark)
            while found:
                await anyio.sleep(_POLL_S)
                found = await run_sync(lambda: any(marked([mark])))
        self._spawner.kill_group(process)
        await kill_marked(mark)
        with anyio.move_on_after(_EXIT_WAIT_S):
            await _keep_end(process.stdout, output)
        with anyio.move_on_after(_EXIT_WAIT_S):
            await process.aclose()


def _terminate(mark: str) -> bool:
    """Ask every process that has the mark to end, and return whether there was one."""
    found = list(marked([mark]))
    for process in found:
        with suppress(OSError):
            os.kill(process.pid, signal.SIGTERM)
    return bool(found)


async def _keep_end(stream: ByteReceiveStream, kept: bytearray) -> None:
    async for chunk in stream:
        kept += chunk
        del kept[:-_KEPT_BYTES]


def _readable(output: bytearray, redactor: Redactor) -> str:
    """Secrets are removed before the text is cut, since half of one could not be recognised."""
    text = redactor.redact(output.decode(errors="replace")).strip()
    if len(text) > MAX_OUTPUT_CHARS:
        return f"…{text[-MAX_OUTPUT_CHARS:]}"
    return text
