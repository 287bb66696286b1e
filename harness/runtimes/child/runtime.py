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
from harness.runtimes.child.background import AgentProcess, Background
from harness.runtimes.child.link import AgentLink, Launch, ProcessSource, ProcessSources, failure
from harness.runtimes.child.process_pool import ProcessPool
from harness.runtimes.child.runner import ProcessRecord, Runner, read_process_record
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
NODE = "Node 22.19 or newer"

_CLOSING_WAIT_S = 30

log = logging.getLogger("midturn.agent")


@dataclass
class _OpenState:
    program: str
    tools: Sequence[Tool]
    sources: ProcessSources
    processes: ProcessPool[AgentLink]
    calls: dict[str, RunCalls] = field(default_factory=dict)
    """By session, for each one that has a run."""


class ChildRuntime(ABC):
    """The base of `PiRuntime` and `AcpRuntime`, which add a command line and a protocol."""

    can_take_out = False
    has_background = True
    has_local_files = True
    starts_turns = True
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
        self._state: _OpenState | None = None
        self.own_setup = Setup(cwd=self._cwd)

    @abstractmethod
    def _spawn(self, launch: Launch) -> Opener:
        """Start the process, as a peer in JSON-RPC. Raises an `AgentError`."""

    @abstractmethod
    def _handshake(
        self, child: Transport, launch: Launch
    ) -> AbstractAsyncContextManager[AgentLink]:
        """Shake hands. Raises an `AgentError`."""

    @abstractmethod
    async def _delete(self, program: str, threads: Sequence[str]) -> None:
        """Delete conversations that no process has open. Raises an `AgentError` or an `OSError`."""

    @asynccontextmanager
    async def open(self, tools: Sequence[Tool]) -> AsyncIterator[None]:
        """Check that the agent starts, and offer it `tools` for the length of the block."""
        if self._state:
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
            self.can_take_out |= sources(None).has_nothing_to_take_out
            idle_s: float = IDLE_S
            max_idle: float = MAX_IDLE
            if not link.keeps_conversations:
                idle_s = math.inf  # The conversation would go with the process.
            if self._record or self._replay:
                idle_s = max_idle = math.inf  # No replay could end the same ones at the same time.
            async with background() as tasks:
                processes = ProcessPool[AgentLink](tasks, idle_s, max_idle)
                self._state = _OpenState(program, tools, sources, processes)
                try:
                    yield
                finally:
                    self._state = None

    @asynccontextmanager
    async def _deleting_after_recording(self, program: str) -> AsyncIterator[None]:
        """Put deletions off until a recording is over, since they end a session's process."""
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

    def _sources(self) -> AbstractAsyncContextManager[ProcessSources]:
        if self._record:
            from harness.runtimes.child.cassettes import recording

            return recording(self._record, self._cwd)
        if self._replay:
            from harness.runtimes.child.cassettes import replaying

            return replaying(self._replay, self._cwd)
        return nullcontext(lambda session: ProcessSource())

    async def run(self, run: Run) -> Ending:
        """Carry out `run` on its session's process, which is started if there is none."""
        if self._state is None:
            raise HarnessClosed("the runtime is not open")
        state, calls = self._state, RunCalls(run)
        state.calls[run.session] = calls
        try:
            ending = await self._run(state, run, calls)
        finally:
            del state.calls[run.session]
            with anyio.CancelScope(shield=True):
                await calls.end()
        return replace(ending, reason=self._redact(ending.reason))

    async def let_go(self, session: str) -> None:
        """End what `session` has left running, which no stop on another host could reach."""
        if self._state is None:
            return
        link = self._state.processes.link_of(session)
        if link:
            await link.background.end("since the session may move to another host")
            link.background.detach()

    async def delete_threads(self, threads: Sequence[str]) -> None:
        """Delete the conversations named `threads`. Raises `ConfigError` if the agent cannot."""
        if self._state is None:
            raise HarnessClosed("the runtime is not open")
        state = self._state
        if self._record:
            self._to_delete += threads
        if self._record or self._replay:
            return
        await state.processes.end_idle(lambda link: link.thread in threads)
        try:
            await self._delete(state.program, threads)
        except (AgentError, OSError) as error:
            reason = self._redact(str(error))
            raise ConfigError(f"the agent could not delete the conversation: {reason}") from None

    async def _end_left_running(self, state: _OpenState, run: Run, record: ProcessRecord) -> None:
        """A host that is killed between runs leaves its agent's commands behind, unlisted.

        The record is all that names them, and is about to name another process.
        """
        link = state.processes.link_of(run.session)
        if record.mark and not (link and link.mark == record.mark):
            earlier = Background(record.agent, self._redact)
            await earlier.look(run.own_work)
            if run.kind is RunKind.STOP:
                await earlier.end()
            else:
                await earlier.end("since the host that started it has gone")
        if link and run.kind is RunKind.STOP:
            await link.background.look(run.own_work)
            await link.background.end()

    async def _run(self, state: _OpenState, run: Run, calls: RunCalls) -> Ending:
        session, setup, record = run.session, run.setup, await read_process_record(run)
        tools = [tool for tool in state.tools if setup.tools is None or tool.name in setup.tools]

        def connect() -> AbstractAsyncContextManager[AgentLink]:
            source, program = state.sources(session), state.program
            return self._start(source, program, setup, tools, lambda: state.calls.get(session))

        def supervise() -> Supervisor[AgentLink]:
            return Supervisor(os.path.basename(self._program), connect, self._redact, log)

        if run.kind is RunKind.RECOVER and record.mark:
            await run_sync(end_marked, record.mark)
        else:
            await self._end_left_running(state, run, record)
        if run.kind is RunKind.STOP:
            return Ending(End.INTERRUPTED)  # With no subagents here, it was for `/stop all`.
        if state.sources(session).has_nothing_to_take_out:
            run.taken_out()
        run.watch_files(Path(setup.cwd or self._cwd))
        if run.kind is RunKind.AGENT:
            return await _follow_agent(state, run, record, calls)
        try:
            async with state.processes.use(session, setup, supervise) as supervisor:
                return await Runner(run, record, supervisor, calls).execute()
        except AgentError as error:
            if run.kind is RunKind.RECOVER:
                return Ending(End.ABANDONED, str(error))
            ending = failure(str(error))
        if ending.status is End.BLOCKED:
            # Some agents read their login only when they start, so `/resume` needs a new process.
            refusing = state.processes.link_of(session)
            await state.processes.end_idle(lambda link: link is refusing)
        return ending

    @asynccontextmanager
    async def _start(
        self,
        source: ProcessSource,
        program: str,
        setup: Setup,
        tools: Sequence[Tool],
        calls: Callable[[], RunCalls | None],
    ) -> AsyncIterator[AgentLink]:
        mark = secrets.token_hex(16)
        async with AsyncExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="midturn-")))
            left = Background(AgentProcess(mark), self._redact)
            stack.callback(left.close)
            stack.callback(end_marked, mark)
            host_tools = HostTools(tools, calls)
            command = await stack.enter_async_context(source.offer(host_tools, scratch))
            cwd, env = setup.cwd or self._cwd, self._env | self._host_mark | {MARK: mark}
            setup = replace(setup, model=setup.model or self.own_setup.model)
            launch = Launch(program, cwd, env, setup, command, calls, scratch, source.has_file)
            process = source.process(self._spawn(launch), launch, host_tools)
            child = await stack.enter_async_context(process)
            link = await stack.enter_async_context(self._handshake(child, launch))
            left.agent, link.background = AgentProcess(mark, link.connection.pid, now_ticks()), left
            link.inbox.on_unprompted = left.set_unprompted_turn
            async with background() as tasks:
                tasks.start_soon(left.keep_looking)
                yield link


async def _follow_agent(
    state: _OpenState, run: Run, record: ProcessRecord, calls: RunCalls
) -> Ending:
    """Carry out a run of the kind `agent`, which exists for a turn that the agent has begun."""
    with state.processes.hold(run.session) as supervisor:
        if supervisor is None or supervisor.current is None:
            return Ending(End.COMPLETED)
        link = supervisor.current
        if link.thread != run.thread:
            # The session has left that conversation, as by `/new`, and wants no more of it.
            link.thread = None
            link.inbox.take_waiting()
        return await Runner(run, record, supervisor, calls).follow_unprompted(link)


def find_program(program: str, remedy: str, env: Mapping[str, str]) -> str:
    """Return the program's absolute path. `env` adds to the environment that it will run in."""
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
