"""A `Runtime` that gives each session a process of its own.

So a stop can tell one session's commands from another's, and a crash costs one session a run. A
process is replaced when its session's role or settings change, and all that it started ends too.
"""

import importlib.util
import logging
import math
import os
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from harness.errors import ConfigError, HarnessClosed, StartupError, check_type
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.child.calls import RunCalls
from harness.runtimes.child.link import AgentLink, Launch, failure
from harness.runtimes.child.processes import SessionProcesses
from harness.runtimes.child.programs import find_program
from harness.runtimes.child.runner import Runner, read_memo
from harness.runtimes.commands import MARK, end_marked
from harness.runtimes.contract import Run
from harness.runtimes.setup import Setup
from harness.runtimes.supervision import Supervisor
from harness.runtimes.tools import Tool
from protocol.errors import CodexError
from protocol.redaction import Redactor
from protocol.tasks import background

IDLE_S = 600

log = logging.getLogger("midturn.agent")


@dataclass
class _Opening:
    program: str
    tools: Sequence[Tool]
    processes: SessionProcesses[AgentLink]
    calls: dict[str, RunCalls] = field(default_factory=dict)
    """Of each session that has a run."""


class ChildRuntime(ABC):
    has_local_files = True
    max_input_chars = 1 << 20
    description = ""
    """The agent's name and version, and what it can do. Known once the runtime is open."""

    def __init__(
        self,
        program: str,
        remedy: str,
        cwd: str | os.PathLike[str] | None,
        env: Mapping[str, str] | None,
    ) -> None:
        """`remedy` says what to install if `program` is missing."""
        check_type("cwd", cwd, str | os.PathLike | None, "a path")
        check_type("env", env, Mapping | None, "a mapping")
        self._env = dict(env or {})
        for name, value in self._env.items():
            is_text = isinstance(name, str) and isinstance(value, str)
            if not is_text or "=" in name or "\0" in name + value:
                raise ConfigError(f"env: {name!a:.60} must be a variable's name, with a str")
        self._program = program
        self._remedy = remedy
        self._cwd = os.path.realpath(os.path.expanduser(cwd or "."))
        self._redact = Redactor(os.environ, self._env).redact
        self._opening: _Opening | None = None
        self.own_setup = Setup(cwd=self._cwd)

    @abstractmethod
    def _connect(self, launch: Launch) -> AbstractAsyncContextManager[AgentLink]:
        """Start the process, and shake hands. Raises a `CodexError`."""

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        if self._opening:
            raise StartupError(f"this {type(self).__name__} is open already: make another")
        if tools and importlib.util.find_spec("mcp") is None:
            raise StartupError("host tools reach this agent over MCP: pip install 'midturn[mcp]'")
        if not os.path.isdir(self._cwd):
            raise StartupError(f"the folder {self._cwd} does not exist")
        program = find_program(self._program, self._remedy, self._env)
        try:
            async with self._start(program, Setup(), (), lambda: None) as link:
                self.description = link.description
        except CodexError as error:
            raise StartupError(self._redact(str(error))) from None
        idle_s: float = IDLE_S
        if not link.can_load:
            idle_s = math.inf  # The conversation would go with the process.
        async with background() as tasks:
            self._opening = _Opening(program, tools, SessionProcesses(tasks, idle_s))
            try:
                yield
            finally:
                self._opening = None

    async def run(self, run: Run) -> Ending:
        if self._opening is None:
            raise HarnessClosed("the runtime is not open")
        opening, calls = self._opening, RunCalls(run)
        opening.calls[run.session] = calls
        try:
            ending = await self._run(opening, run, calls)
        finally:
            del opening.calls[run.session]
            with anyio.CancelScope(shield=True):
                await calls.end()
        return replace(ending, reason=self._redact(ending.reason))

    async def _run(self, opening: _Opening, run: Run, calls: RunCalls) -> Ending:
        session, setup, memo = run.session, run.setup, await read_memo(run)
        tools = [tool for tool in opening.tools if setup.tools is None or tool.name in setup.tools]

        def connect() -> AbstractAsyncContextManager[AgentLink]:
            return self._start(opening.program, setup, tools, lambda: opening.calls.get(session))

        def supervise() -> Supervisor[AgentLink]:
            return Supervisor(os.path.basename(self._program), connect, self._redact, log)

        if run.kind is RunKind.RECOVER and memo.mark:
            await run_sync(end_marked, memo.mark)
        run.watch_files(Path(setup.cwd or self._cwd))
        try:
            async with opening.processes.use(session, setup, supervise) as supervisor:
                return await Runner(run, memo, supervisor, calls).carry_out()
        except CodexError as error:
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, str(error))
            return failure(str(error))

    @asynccontextmanager
    async def _start(
        self,
        program: str,
        setup: Setup,
        tools: Sequence[Tool],
        calls: Callable[[], RunCalls | None],
    ) -> AsyncIterator[AgentLink]:
        mark = secrets.token_hex(16)
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="midturn-")))
            stack.callback(end_marked, mark)
            command = None
            if tools:
                from harness.runtimes.child.tool_server import serve_tools

                command = await stack.enter_async_context(serve_tools(tools, scratch, calls))
            env = self._env | {MARK: mark}
            launch = Launch(program, setup.cwd or self._cwd, env, setup, command, calls, scratch)
            link = await stack.enter_async_context(self._connect(launch))
            link.mark = mark
            yield link
