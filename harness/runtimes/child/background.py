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
from harness.runtimes.commands import MARK, describe, ended_notice
from harness.runtimes.contract import OwnWork
from protocol.processes import Process, kill_all, marked
from protocol.tasks import Signal

_LOOK_EVERY_S = 2


class AgentProcess(NamedTuple):
    """One process of an agent, which may have exited."""

    mark: str
    pid: int | None = None
    ready_ticks: int = 0
    """When it was ready. What it had started by then belongs to no run."""


class Background:
    """Tells one session what `agent` does between runs: its commands, and its unprompted turns."""

    def __init__(self, agent: AgentProcess, redact: Callable[[str], str]) -> None:
        self.agent = agent
        self._redact = redact
        self._own_work: OwnWork | None = None
        """`None` while there is no session to tell."""
        self._listed: tuple[BackgroundCommand, ...] = ()
        self._is_closed = False
        self._has_turn = False
        self._reported = Activity()
        self._changed = Signal()
        self._looking = anyio.Lock()
        """Keeps an older result from overwriting a newer one."""

    async def look(self, own_work: OwnWork) -> None:
        """List the commands, and report to `own_work` from now on.

        Call this only between turns, since a turn's own commands are its tools.
        """
        if self._is_closed:
            return
        self._own_work = own_work
        async with self._looking:
            self._list(await self._find())

    def set_unprompted_turn(self, has_turn: bool) -> None:
        """Report whether the agent has begun a turn that no run follows yet."""
        self._has_turn = has_turn
        self._report()

    async def keep_looking(self) -> None:
        """Poll the listed commands, since nothing announces the end of another's child."""
        while True:
            await self._changed.until(lambda: self._listed)
            await anyio.sleep(_LOOK_EVERY_S)
            async with self._looking:
                alive = {each.id for each in await self._find()}
                self._list(tuple(each for each in self._listed if each.id in alive))

    async def end(self, why: str | None = None) -> None:
        """Kill the commands. With `why`, the session gets a notice that gives this reason."""
        async with self._looking:
            await run_sync(kill_all, self._processes)
            self._tell_ended(why)

    def close(self) -> None:
        """Report nothing more. The agent has exited, and its commands have been killed."""
        self._tell_ended("with the agent's process")
        self._is_closed = True
        self.detach()

    def detach(self) -> None:
        """Report nothing until the session's next run here."""
        self._own_work = None

    def _tell_ended(self, why: str | None) -> None:
        ended = self._listed
        self._list(())
        if ended and why and self._own_work:
            self._own_work.emit(ended_notice(why, ended))

    def _list(self, found: tuple[BackgroundCommand, ...]) -> None:
        if self._own_work:
            self._listed = found
            self._changed.notify()
            self._report()

    def _report(self) -> None:
        activity = Activity(turn=self._has_turn, background=self._listed)
        if self._own_work and activity != self._reported:
            self._reported = activity
            self._own_work.report(activity)

    async def _find(self) -> tuple[BackgroundCommand, ...]:
        found = await run_sync(_by_command, self.agent)
        return tuple(describe(str(id), found[id], self._redact) for id in sorted(found))

    def _processes(self) -> list[Process]:
        return [each for members in _by_command(self.agent).values() for each in members]


def _by_command(agent: AgentProcess) -> dict[int, list[Process]]:
    processes = {each.pid: each for each in marked([f"{MARK}={agent.mark}"])}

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
