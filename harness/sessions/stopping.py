"""Stops a session, and says what the stop found."""

import anyio
from msgspec import Struct
from msgspec.structs import replace

from harness.queue import facts
from harness.queue.message import Kind
from harness.queue.model import State
from harness.queue.work import BackgroundCommand, Subagent
from harness.sessions.run import LiveRun
from harness.sessions.run_output import describe_tool
from harness.sessions.session import Session

_SEARCH_WAIT_S = 2


class StopReport(Struct, frozen=True):
    """What a stop found, and what it ended. It rolls nothing back.

    Attributes:
        was_running: Whether a run, a subagent, or a sync, an undo or a publish was going.
        cancelled: The ids of the messages that will never reach the model.
        finished_tools: The tool calls that the run had finished.
        stopped_tools: The tool calls that the stop cut off.
        changed_files: The files that the run had changed.
        unconfirmed: The runtime could not be reached, or a tool ignored the stop, so work may still
            go on.
        stopped_subagents: The subagents that the stop ended.
        stopped_background: The commands that had been left running, and that the stop ended.
        paused_goal: The objective of the goal that the stop has paused.
        spared: Work goes on, or waits, that the role which asked for the stop may not end.
    """

    was_running: bool
    cancelled: tuple[str, ...] = ()
    finished_tools: tuple[str, ...] = ()
    stopped_tools: tuple[str, ...] = ()
    changed_files: tuple[str, ...] = ()
    unconfirmed: bool = False
    stopped_subagents: tuple[Subagent, ...] = ()
    stopped_background: tuple[BackgroundCommand, ...] = ()
    paused_goal: str | None = None
    spared: bool = False


def _what_runs(session: Session, background: bool) -> StopReport:
    work = session.queue.work
    open_tools: tuple[str, ...] = ()
    if session.run:
        open_tools = tuple(map(describe_tool, session.run.output.tools.open.values()))
    return StopReport(
        was_running=bool(session.run or work.activity.subagents),
        stopped_tools=open_tools,
        stopped_subagents=work.activity.subagents,
        stopped_background=tuple(work.commands_to_end(background)),
    )


class Stopping:
    """One stop of a session, which takes effect as soon as this is made."""

    def __init__(
        self, session: Session, *, background: bool = False, role: str | None = None
    ) -> None:
        queue = session.queue
        entries, work, reach = queue.entries, queue.work, queue.reach
        self.entries = [
            entry
            for entry in (*entries.delivered, *entries.waiting)
            if entry.kind is not Kind.SUMMARY and reach.may_end(role, entry.role)
        ]
        ends_run = reach.may_end(role, queue.role)
        self.found_run = ends_run and session.run is not None
        self._session = session
        self._searches = background and not self.found_run
        self._found = StopReport(was_running=False)
        if ends_run:
            self._found = _what_runs(session, background)
            session.note_stop()
        self._found = replace(self._found, spared=not queue.all_in_reach(role))
        if work.active_goal and reach.may_end(role, work.goal_origin.role):
            self._found = replace(self._found, paused_goal=work.active_goal.objective)
        self.job = session.workspace.job
        """The sync, undo or publish that it ends."""
        if self.job and reach.may_end(role, self.job.origin.role):
            self.job.stop()
            self._found = replace(self._found, was_running=True)
        elif self.job:
            self.job = None
            self._found = replace(self._found, spared=True)
        session.apply(facts.Stop(background, role))
        self._runs: list[LiveRun] = []
        if session.run and session.run.stopping:
            self._runs.append(session.run)

    async def wait(self) -> None:
        """Wait until all has really ended. What outlives one run is ended by a further one."""
        if self.job:
            await self.job.over.wait()
        while self._runs and not self._runs[-1].over.is_set():
            await self._runs[-1].over.wait()
            run = self._session.run
            if run and run.stopping and run is not self._runs[-1]:
                self._runs.append(run)

    async def report(self) -> StopReport:
        if self._searches:
            # A command that no list had is found only now, and may be all that there is to report.
            with anyio.move_on_after(_SEARCH_WAIT_S):
                await self.wait()
        files: tuple[str, ...] = ()
        finished: list[str] = []
        commands = {each.id: each for each in self._found.stopped_background}
        subagents = {each.id: each for each in self._found.stopped_subagents}
        stopped = list(self._found.stopped_tools)
        for run in self._runs:
            # A recovery finds subagents and tools only after the stop has begun.
            subagents |= run.found_subagents
            stopped += [tool for tool in run.output.tools.cancelled if tool not in stopped]
            for command in run.found_background.values():
                commands.setdefault(command.id, command)
            files += await run.changed_files()
            finished += run.output.tools.finished
        return replace(
            self._found,
            cancelled=tuple(entry.id for entry in self.entries if entry.state is State.CANCELLED),
            finished_tools=tuple(finished),
            stopped_tools=tuple(tool for tool in stopped if tool not in finished),
            stopped_subagents=tuple(subagents.values()),
            stopped_background=tuple(commands.values()),
            changed_files=tuple(dict.fromkeys(files)),
            unconfirmed=any(run.unconfirmed for run in self._runs),
        )
