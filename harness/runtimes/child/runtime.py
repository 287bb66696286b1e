"""A `Runtime` that gives each session a process of its own.

So a stop can tell one session's commands from another's, and a crash costs one session a run. A
process is replaced when its session's role or settings change, and all that it started ends too.
"""

import importlib.util
import logging
import math
import os
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from harness.errors import ConfigError, HarnessClosed, StartupError, check_type
from harness.queue.model import End, Ending, RunKind
from harness.runtimes.child.agent_requests import HostTools, RunCalls
from harness.runtimes.child.background import Agent, LeftRunning
from harness.runtimes.child.link import AgentLink, Launch, Source, Sources, failure
from harness.runtimes.child.process_pool import SessionProcesses
from harness.runtimes.child.runner import Memo, Runner, read_memo
from harness.runtimes.commands import MARK, end_marked, end_predecessors, now_ticks
from harness.runtimes.contract import Run
from harness.runtimes.setup import Setup
from harness.runtimes.supervision import Supervisor
from harness.runtimes.tools import Tool
from protocol.errors import AgentError
from protocol.redaction import Redactor
from protocol.tasks import background
from protocol.transports.base import Opener, Transport

if TYPE_CHECKING:
    from protocol.cassettes import Player, Recorder

IDLE_S = 600
MAX_IDLE = 8

_CLOSING_WAIT_S = 30

log = logging.getLogger("midturn.agent")


@dataclass
class _Opening:
    program: str
    tools: Sequence[Tool]
    sources: Sources
    processes: SessionProcesses[AgentLink]
    calls: dict[str, RunCalls] = field(default_factory=dict)
    """Of each session that has a run."""


class ChildRuntime(ABC):
    has_background = True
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
        record: "str | os.PathLike[str] | Recorder | None",
        replay: "str | os.PathLike[str] | Player | None",
    ) -> None:
        """`remedy` says what to install if `program` is missing."""
        check_type("cwd", cwd, str | os.PathLike | None, "a path")
        check_type("env", env, Mapping | None, "a mapping")
        self._env = dict(env or {})
        for name, value in self._env.items():
            is_text = isinstance(name, str) and isinstance(value, str)
            if not is_text or "=" in name or "\0" in name + value:
                raise ConfigError(f"env: {name!a:.60} must be a variable's name, with a str")
        if record and replay:
            raise ConfigError("give either record or replay, not both")
        self._to_delete: list[str] = []
        self._record = record
        self._replay = replay
        self._program = program
        self._remedy = remedy
        self._cwd = os.path.realpath(os.path.expanduser(cwd or "."))
        self._redact = Redactor(os.environ, self._env).redact
        self._host_mark: dict[str, str] = {}
        self._opening: _Opening | None = None
        self.own_setup = Setup(cwd=self._cwd)

    @abstractmethod
    def _spawn(self, launch: Launch) -> Opener:
        """Start the process, as a peer in JSON-RPC. Raises an `AgentError`."""

    @abstractmethod
    def _greet(self, child: Transport, launch: Launch) -> AbstractAsyncContextManager[AgentLink]:
        """Shake hands. Raises an `AgentError`."""

    @abstractmethod
    async def _delete(self, program: str, threads: Sequence[str]) -> None:
        """No process has them open. Raises an `AgentError` or an `OSError`."""

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        if self._opening:
            raise StartupError(f"this {type(self).__name__} is open already: make another")
        program = self._program
        if not self._replay:
            program = self._check_machine(tools)
            self._host_mark = await end_predecessors()
        async with self._deleting_after_recording(program), self._sources() as sources:
            try:
                async with self._start(sources(None), program, Setup(), (), lambda: None) as link:
                    self.description = link.description
            except AgentError as error:
                raise StartupError(self._redact(str(error))) from None
            idle_s: float = IDLE_S
            max_idle: float = MAX_IDLE
            if not link.can_load:
                idle_s = math.inf  # The conversation would go with the process.
            if self._record or self._replay:
                idle_s = max_idle = math.inf  # No replay could end the same ones at the same time.
            async with background() as tasks:
                processes = SessionProcesses[AgentLink](tasks, idle_s, max_idle)
                self._opening = _Opening(program, tools, sources, processes)
                try:
                    yield
                finally:
                    self._opening = None

    @asynccontextmanager
    async def _deleting_after_recording(self, program: str) -> AsyncIterator[None]:
        """A deletion ends the session's process, which a replay would have to do as well."""
        try:
            yield
        finally:
            threads, self._to_delete = self._to_delete, []
            try:
                if threads:
                    with anyio.fail_after(_CLOSING_WAIT_S, shield=True):
                        await self._delete(program, threads)
            except (AgentError, OSError) as error:
                log.warning("a forgotten conversation is left: %s", self._redact(repr(error)))

    def _check_machine(self, tools: Sequence[Tool]) -> str:
        """Return the program's path. A replay needs none of this."""
        if tools and importlib.util.find_spec("mcp") is None:
            raise StartupError("host tools reach this agent over MCP: pip install 'midturn[mcp]'")
        if not os.path.isdir(self._cwd):
            raise StartupError(f"the folder {self._cwd} does not exist")
        return find_program(self._program, self._remedy, self._env)

    def _sources(self) -> AbstractAsyncContextManager[Sources]:
        if self._record:
            from harness.runtimes.child.cassettes import recording

            return recording(self._record, self._cwd)
        if self._replay:
            from harness.runtimes.child.cassettes import replaying

            return replaying(self._replay, self._cwd)
        return nullcontext(lambda session: Source())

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

    async def let_go(self, session: str) -> None:
        """No stop on another host could reach what the session has left running here."""
        if self._opening is None:
            return
        link = self._opening.processes.link_of(session)
        if link:
            await link.left.end("since the session may move to another host")

    async def delete_threads(self, threads: Sequence[str]) -> None:
        if self._opening is None:
            raise HarnessClosed("the runtime is not open")
        opening = self._opening
        if self._record:
            self._to_delete += threads
        if self._record or self._replay:
            return
        await opening.processes.end_idle(lambda link: link.thread in threads)
        try:
            await self._delete(opening.program, threads)
        except (AgentError, OSError) as error:
            reason = self._redact(str(error))
            raise ConfigError(f"the agent could not delete the conversation: {reason}") from None

    async def _end_left_running(self, opening: _Opening, run: Run, memo: Memo) -> None:
        """A host that is killed between runs leaves its agent's commands behind, unlisted.

        The memo is all that names them, and is about to name another process.
        """
        link = opening.processes.link_of(run.session)
        if memo.mark and not (link and link.mark == memo.mark):
            earlier = LeftRunning(memo.agent, self._redact)
            await earlier.look(run.own_work)
            if run.kind is RunKind.STOP:
                await earlier.end()
            else:
                await earlier.end("since the host that started it has gone")
        if link and run.kind is RunKind.STOP:
            await link.left.look(run.own_work)
            await link.left.end()

    async def _run(self, opening: _Opening, run: Run, calls: RunCalls) -> Ending:
        session, setup, memo = run.session, run.setup, await read_memo(run)
        tools = [tool for tool in opening.tools if setup.tools is None or tool.name in setup.tools]

        def connect() -> AbstractAsyncContextManager[AgentLink]:
            source, program = opening.sources(session), opening.program
            return self._start(source, program, setup, tools, lambda: opening.calls.get(session))

        def supervise() -> Supervisor[AgentLink]:
            return Supervisor(os.path.basename(self._program), connect, self._redact, log)

        if run.kind is RunKind.RECOVER and memo.mark:
            await run_sync(end_marked, memo.mark)
        else:
            await self._end_left_running(opening, run, memo)
        if run.kind is RunKind.STOP:
            return Ending(End.INTERRUPTED)  # With no subagents here, it was for `/stop all`.
        run.watch_files(Path(setup.cwd or self._cwd))
        try:
            async with opening.processes.use(session, setup, supervise) as supervisor:
                return await Runner(run, memo, supervisor, calls).carry_out()
        except AgentError as error:
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, str(error))
            return failure(str(error))

    @asynccontextmanager
    async def _start(
        self,
        source: Source,
        program: str,
        setup: Setup,
        tools: Sequence[Tool],
        calls: Callable[[], RunCalls | None],
    ) -> AsyncIterator[AgentLink]:
        mark = secrets.token_hex(16)
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="midturn-")))
            left = LeftRunning(Agent(mark), self._redact)
            stack.callback(left.close)
            stack.callback(end_marked, mark)
            host_tools = HostTools(tools, calls)
            command = await stack.enter_async_context(source.offer(host_tools, scratch))
            cwd, env = setup.cwd or self._cwd, self._env | self._host_mark | {MARK: mark}
            setup = replace(setup, model=setup.model or self.own_setup.model)
            launch = Launch(program, cwd, env, setup, command, calls, scratch, source.has_file)
            process = source.process(self._spawn(launch), launch, host_tools)
            child = await stack.enter_async_context(process)
            link = await stack.enter_async_context(self._greet(child, launch))
            left.agent, link.left = Agent(mark, link.connection.pid, now_ticks()), left
            async with background() as tasks:
                tasks.start_soon(left.keep_looking)
                yield link


NODE = "Node 22.19 or newer"


def find_program(program: str, remedy: str, env: Mapping[str, str]) -> str:
    """Its absolute path. `env` is what is added to the environment that it will run in."""
    path = env.get("PATH", os.environ.get("PATH"))
    found = shutil.which(os.path.expanduser(program), path=path)
    if found is None:
        raise StartupError(f"no executable at {program!r}: {remedy}")
    if _runs_on_node(found) and shutil.which("node", path=path) is None:
        raise StartupError(f"{program} runs on Node, and `node` is not on PATH: install {NODE}")
    return os.path.abspath(found)


def _runs_on_node(program: str) -> bool:
    with suppress(OSError), open(program, "rb") as file:
        words = file.readline(200).split()
        return words[:1] == [b"#!/usr/bin/env"] and b"node" in words
    return False
