"""Finds processes by a variable in their environment. It finds none without Linux's `/proc`.

A process can outlive its parent and detach itself, but it keeps the environment that it was started
with. So a variable there, its mark, says whose it is.
"""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import anyio

_KILL_WAIT_S = 5
_POLL_S = 0.01
_SWEEPS = 5


class Process(NamedTuple):
    pid: int
    parent: int
    leader: int
    """The leader of its session, in the operating system's sense."""
    started_ticks: int
    variables: list[bytes]
    arguments: list[bytes]


def marked(marks: Collection[str]) -> Iterator[Process]:
    """The processes that have one of `marks`, as `NAME=VALUE`."""
    wanted = {os.fsencode(mark) for mark in marks}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
            if wanted.isdisjoint(variables):
                continue
            stat = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            yield Process(
                pid=int(folder.name),
                parent=int(stat[1]),
                leader=int(stat[3]),
                started_ticks=int(stat[19]),
                variables=variables,
                arguments=(folder / "cmdline").read_bytes().rstrip(b"\0").split(b"\0"),
            )


def kill_all(find: Callable[[], list[Process]]) -> bool:
    """Kill what `find` returns, in rounds, since a process can fork until it is killed.

    Returns whether all have gone. One that is killed can take a moment to exit.
    """
    for _ in range(_SWEEPS):
        targets = find()
        if not targets:
            return True
        for process in targets:
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
    return False


async def kill_marked(mark: str) -> None:
    """Kill the processes that have `mark`, and wait until they are gone, even if cancelled."""
    with anyio.move_on_after(_KILL_WAIT_S, shield=True):
        while not await anyio.to_thread.run_sync(kill_all, lambda: list(marked([mark]))):
            await anyio.sleep(_POLL_S)
