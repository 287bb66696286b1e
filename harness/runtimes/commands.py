"""Finds and ends the commands that an agent has started. Linux only, since it reads `/proc`.

A command can outlive the turn and the agent, and can detach itself. It still carries the
environment that it was started with, so a variable there says whose it is.
"""

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from contextvars import ContextVar
from pathlib import Path

from anyio.to_thread import run_sync

from harness.events import Notice
from harness.queue.text import clip
from harness.queue.work import BackgroundCommand
from protocol.processes import Process, kill_all, kill_marked, marked

MARK = "MIDTURN_AGENT_MARK"
"""Set for an agent that works for one session alone, and so inherited by all that it starts."""

held_state_dir: ContextVar[Path | None] = ContextVar("held_state_dir", default=None)
"""Set while a host that has its state directory to itself opens its runtimes."""

MAX_COMMAND_CHARS = 1000

_LISTED = 10
_HOST_MARK = "MIDTURN_HOST_MARK"

log = logging.getLogger("midturn.agent")


def now_ticks() -> int:
    """The clock in which `/proc` gives a process's start."""
    if sys.platform != "linux":
        return 0
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK") // 10**9


async def end_predecessors() -> dict[str, str]:
    """Kill what a killed host's agents have left. Returns the variables to give to our own.

    No live host has this mark, since we hold the directory. Among several, the watchdog does this.
    """
    folder = held_state_dir.get()
    if folder is None:
        return {}
    # A container may have another folder under the same path.
    mark = f"{folder.resolve()}:{folder.stat().st_ino}"
    variable = f"{_HOST_MARK}={mark}"
    # If one of those commands has started this host, the host would kill itself.
    if os.environ.get(_HOST_MARK) != mark and await run_sync(lambda: any(marked([variable]))):
        log.warning("ending what the agents of the last host have left running")
        await kill_marked(variable)
    return {_HOST_MARK: mark}


def end_marked(mark: str, since_ticks: int = 0, agent_pid: int | None = None) -> None:
    """Kill what the agent with this `MARK` has started since then. With 0, kill the agent too.

    Agents start each command in a session of its own. So what a command that an earlier run left
    running has started in the meantime is spared with it.
    """

    def command_of(process: Process) -> int:
        if process.leader == agent_pid:
            return process.pid
        return process.leader

    end_commands([f"{MARK}={mark}"], since_ticks, command_of)


def end_commands(
    marks: Collection[str], since_ticks: int, command_of: Callable[[Process], Hashable]
) -> None:
    """Kill each process that has one of `marks`, as `NAME=VALUE`, unless its command is older."""

    def targets() -> list[Process]:
        processes = list(marked(marks))
        older = {command_of(each) for each in processes if each.started_ticks < since_ticks}
        return [each for each in processes if command_of(each) not in older]

    kill_all(targets)


# How a session is told of the commands that its runs have left behind


def describe(
    id: str, members: Iterable[Process], redact: Callable[[str], str]
) -> BackgroundCommand:
    """Describe a command by its oldest process, whose expanded arguments may hold secrets."""
    oldest = min(members, key=lambda each: (each.started_ticks, each.pid))
    line = ""
    for word in oldest.arguments:
        line += f" {shlex.quote(redact(word.decode(errors='replace')))}"
        if len(line) > MAX_COMMAND_CHARS + 1:
            break
    return BackgroundCommand(id, clip(line[1:], MAX_COMMAND_CHARS))


def ended_notice(why: str, commands: Sequence[BackgroundCommand], subagents: int = 0) -> Notice:
    lines = [f"What was left running has ended, {why}:"]
    lines += [f"- {clip(' '.join(each.command.split()), 200)}" for each in commands[:_LISTED]]
    if len(commands) > _LISTED:
        lines.append(f"- and {len(commands) - _LISTED} more")
    if subagents:
        lines.append(f"- subagents at work: {subagents}")
    return Notice(code="background_ended", text="\n".join(lines))
