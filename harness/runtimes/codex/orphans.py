"""Ends the commands that Codex has lost track of. Linux only, since it reads `/proc`.

An interrupt that lands while the sandbox is starting kills the launcher and orphans the command,
which Codex then neither lists nor ends. A command can also detach itself. Either way it still
carries the variables in which Codex names the thread and the tool call that started it.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path

_SWEEPS = 5


def now_ticks() -> int:
    """The clock in which `/proc` gives a process's start."""
    with suppress(OSError):
        seconds = float(Path("/proc/uptime").read_text().split()[0])
        return round(seconds * os.sysconf("SC_CLK_TCK"))
    return 0


def end_orphans(thread: str, since_ticks: int) -> None:
    """Kill what the thread's tool calls have started since then, and spare earlier calls' work."""
    for _ in range(_SWEEPS):
        calls = _processes_by_call(thread).values()
        orphans = [pid for call in calls if min(call.values()) >= since_ticks for pid in call]
        if not orphans:
            return
        for pid in orphans:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)


def _processes_by_call(thread: str) -> dict[bytes, dict[int, int]]:
    marks = {f"{name}={thread}".encode() for name in ("CODEX_THREAD_ID", "CODEX_SESSION_ID")}
    calls: dict[bytes, dict[int, int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            variables = (folder / "environ").read_bytes().split(b"\0")
            if not marks.isdisjoint(variables):
                started = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[19])
                named = (v for v in variables if v.startswith(b"CODEX_TOOL_CALL_ID="))
                calls.setdefault(next(named, folder.name.encode()), {})[int(folder.name)] = started
    return calls
