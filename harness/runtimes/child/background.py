"""Lists and ends the commands that an agent's finished runs have left running.

Neither Pi nor ACP tells of them, so they are found among the processes that have the agent's mark.
Agents start each command in a session of its own, and keep their helpers, such as MCP servers, in
theirs. What stands in the agent's session is a command only once it has lost its parent.
"""

from collections.abc import Callable
from typing import NamedTuple

import anyio
from anyio.to_thread import run_sync

from harness.queue.work import Activity, BackgroundCommand
from harness.runtimes import commands
from harness.runtimes.commands import MARK, Process
from harness.runtimes.contract import OwnWork
from harness.runtimes.left_commands import describe, ended_notice

_LOOK_EVERY_S = 2


class AgentProcess(NamedTuple):
    """One process of an agent, which may have exited."""

    mark: str
    pid: int | None = None
    ready_ticks: int = 0
    """What it had started by then is no run's."""


class Background:
    """What one session has been told that `agent` has left running."""

    def __init__(self, agent: AgentProcess, redact: Callable[[str], str]) -> None:
        self.agent = agent
        self._redact = redact
        self._own_work: OwnWork | None = None
        self._listed: tuple[BackgroundCommand, ...] = ()
        self._is_closed = False
        """A look that was under way at the close has found what is gone by now."""
        self._has_some = anyio.Event()
        self._looking = anyio.Lock()
        """So that an older look cannot overwrite a newer one."""

    async def look(self, line: OwnWork) -> None:
        """Only between turns: a turn's own commands are its tools."""
        self._own_work = line
        async with self._looking:
            self._report(await self._find())

    async def keep_looking(self) -> None:
        """Nothing announces the end of a process that is not our child."""
        while True:
            await self._has_some.wait()
            await anyio.sleep(_LOOK_EVERY_S)
            async with self._looking:
                alive = {each.id for each in await self._find()}
                self._report(tuple(each for each in self._listed if each.id in alive))

    async def end(self, why: str | None = None) -> None:
        """With `why`, the session is told. A stop has a report of its own."""
        async with self._looking:
            await run_sync(commands.kill_all, self._processes)
            self._tell_ended(why)

    def close(self) -> None:
        """The agent has exited, and all that had its mark has been killed."""
        self._tell_ended("with the agent's process")
        self._is_closed = True

    def _tell_ended(self, why: str | None) -> None:
        ended = self._listed
        self._report(())
        if ended and why and self._own_work:
            self._own_work.emit(ended_notice(why, ended))

    def _report(self, found: tuple[BackgroundCommand, ...]) -> None:
        if found == self._listed or self._own_work is None or self._is_closed:
            return
        self._listed = found
        if found:
            self._has_some.set()
        else:
            self._has_some = anyio.Event()
        self._own_work.report(Activity(background=found))

    async def _find(self) -> tuple[BackgroundCommand, ...]:
        found = await run_sync(_by_command, self.agent)
        return tuple(describe(str(id), found[id], self._redact) for id in sorted(found))

    def _processes(self) -> list[Process]:
        return [each for members in _by_command(self.agent).values() for each in members]


def _by_command(agent: AgentProcess) -> dict[int, list[Process]]:
    processes = {each.pid: each for each in commands.marked([f"{MARK}={agent.mark}"])}

    def command_of(process: Process) -> int:
        if process.leader != agent.pid:
            return process.leader
        while process.parent in processes:
            process = processes[process.parent]
        return process.pid

    found: dict[int, list[Process]] = {}
    for process in processes.values():
        found.setdefault(command_of(process), []).append(process)
    return {
        id: members
        for id, members in found.items()
        if id != agent.pid and all(each.started_ticks >= agent.ready_ticks for each in members)
    }
