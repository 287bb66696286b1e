"""Runs each check in a worker process, so that a slow one delays nobody else.

A check can take for ever: an everyday pattern backtracks, `$ref`s multiply, and `uniqueItems` is
quadratic. A thread would not help, since `re` holds the GIL and a thread cannot be ended.

A worker is started when a check finds none idle, so a harness with no schemas has none.
"""

import hashlib
import logging
import os
import subprocess
import sys
from contextlib import suppress

import anyio
import msgspec
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from harness.validation import checks
from harness.validation.checks import Fault, Request

MAX_SCHEMA_CHARS = 100_000
MAX_ANSWER_CHARS = 1024 * 1024
CPU_S = 3.0
"""For one check. It is CPU time, so a busy machine fails no check."""

_WAIT_S = 60
_MAX_WORKERS = 8
_MAX_SCHEMA_CHECKS = 2
"""Lanes bound the other checks, but anyone can submit schemas at any rate."""
_KEPT_WORKERS = 2
_KEPT_SCHEMAS = 1000
_MAX_LINE_BYTES = 64 * 1024

log = logging.getLogger("midturn")


class Validator:
    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._is_closed = False
        self._workers = anyio.Semaphore(_MAX_WORKERS)
        self._schema_checks = anyio.Semaphore(_MAX_SCHEMA_CHECKS)
        self._good_schemas: set[bytes] = set()

    async def check_schema(self, schema: str) -> Fault | None:
        digest = hashlib.sha256(schema.encode()).digest()
        if digest in self._good_schemas:
            return None
        with anyio.move_on_after(_WAIT_S):
            async with self._schema_checks:
                fault = await self._check(Request(schema, None, CPU_S))
            if len(self._good_schemas) >= _KEPT_SCHEMAS:
                self._good_schemas.clear()
            if fault is None:
                self._good_schemas.add(digest)
            return fault
        return _overdue()

    async def check_value(self, schema: str, value: str) -> Fault | None:
        """Both are JSON texts."""
        with anyio.move_on_after(_WAIT_S):
            return await self._check(Request(schema, value, CPU_S))
        return _overdue()

    async def check_answer(self, schema: str, answer: str) -> str | None:
        """Why the answer to a message with that `output_schema` cannot be accepted, or `None`."""
        if len(answer) > MAX_ANSWER_CHARS:
            return f"the answer is longer than {MAX_ANSWER_CHARS:,} characters"
        fault = await self.check_value(schema, answer)
        if fault is None:
            return None
        match fault.cause:
            case "not_json":
                return f"the answer is not JSON: {fault.detail}"
            case "mismatch":
                return f"the answer breaks the schema at {fault.detail}"
        return f"the schema cannot be applied: {fault.detail}"

    async def _check(self, request: Request) -> Fault | None:
        async with self._workers:
            try:
                if self._idle:
                    with suppress(OSError):  # Something has killed it since its last check.
                        return await self._ask(self._idle.pop(), request)
                return await self._ask(await _start_worker(), request)
            except OSError as error:
                log.error("a JSON Schema check could not be run: %s", error)
                return Fault("not_checked", "the process that checks it failed; the log says why")

    async def _ask(self, worker: Process, request: Request) -> Fault | None:
        """The worker is idle afterwards, or has ended. Raises `OSError`."""
        assert worker.stdin and worker.stdout
        try:
            await worker.stdin.send(msgspec.json.encode(request) + b"\n")
            lines = BufferedByteReceiveStream(worker.stdout)
            line = await lines.receive_until(b"\n", _MAX_LINE_BYTES)
            fault: Fault | None = msgspec.json.decode(line, type=Fault | None)
        except (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError):
            await worker.aclose()
            return _explain_exit(worker.returncode)
        except BaseException:
            await _end(worker)
            raise
        is_wanted = len(self._idle) < _KEPT_WORKERS + self._workers.statistics().tasks_waiting
        if is_wanted and not self._is_closed:
            self._idle.append(worker)
        else:
            await _end(worker)
        return fault

    async def aclose(self) -> None:
        self._is_closed = True
        while self._idle:
            await _end(self._idle.pop())


async def _start_worker() -> Process:
    with anyio.CancelScope(shield=True):  # asyncio loses a process whose start is cancelled.
        return await anyio.open_process(
            # It finds its libraries where this process does, and nothing in its own folder.
            [sys.executable, "-P", checks.__file__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end it while the host drains.
        )
    raise AssertionError


async def _end(worker: Process) -> None:
    with anyio.CancelScope(shield=True):
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.aclose()


def _explain_exit(code: int | None) -> Fault:
    if code == checks.OUT_OF_TIME:
        hint = "a pattern that repeats a repetition is the usual cause"
        return Fault("too_costly", f"checking took more than {CPU_S:g} s of CPU time; {hint}")
    if code == checks.OUT_OF_MEMORY:
        return Fault("too_costly", f"checking took more than {checks.MAX_MEMORY_MIB} MiB of memory")
    raise ChildProcessError(f"`{sys.executable} -P {checks.__file__}` ended with the code {code}")


def _overdue() -> Fault:
    return Fault("not_checked", f"the host was too busy to check it within {_WAIT_S} s")
